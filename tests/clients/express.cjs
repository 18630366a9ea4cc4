// An express-rate-limit server with one route for each header format. Takes its port.
const express = require("express");
const { rateLimit } = require("express-rate-limit");

const app = express();
for (const format of ["legacy", "draft-6", "draft-7", "draft-8"]) {
  const legacy = format === "legacy";
  const limit = rateLimit({
    windowMs: 600_000,
    limit: 3,
    legacyHeaders: legacy,
    standardHeaders: legacy ? false : format,
    keyGenerator: (request) => request.get("X-API-Key"),
  });
  app.get(`/${format}`, limit, (request, response) => response.end());
}
app.listen(Number(process.argv[2]), "127.0.0.1");
