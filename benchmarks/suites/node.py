"""Node's limiters, which count in private memory under a JIT compiler."""

import json
import subprocess

from benchmarks.harness import Row, each, race
from benchmarks.suites.core import KEYS
from tests.support.processes import TOOLS
from tidegate import Limiter

SCRIPT = """
const { MemoryStore } = require("express-rate-limit");
const { RateLimiterMemory } = require("rate-limiter-flexible");
const store = new MemoryStore();
store.init({ windowMs: 60000 });
const flexible = new RateLimiterMemory({ points: 100, duration: 60 });
const hits = {
  "express-rate-limit": (key) => store.increment(key),
  "rate-limiter-flexible": (key) => flexible.consume(key),
};
(async () => {
  const keys = await require("stream/consumers").json(process.stdin);
  const medians = {};
  for (const [name, hit] of Object.entries(hits)) {
    const times = [];
    for (let round = 0; round < 21; round++) {
      const started = performance.now();
      for (const key of keys) await hit(key);
      times.push(((performance.now() - started) * 1000) / keys.length);
    }
    medians[name] = times.sort((a, b) => a - b)[10];
  }
  console.log(JSON.stringify(medians));
})();
"""


def rows():
    output = subprocess.check_output(
        ["node", "-e", SCRIPT], input=json.dumps(KEYS), text=True, cwd=TOOLS
    )
    hit = Limiter("api", "100/minute fixed-window", store="memory://").hit
    ours = race({"": each(hit, KEYS)}, len(KEYS), 21)[""]
    for name, theirs in json.loads(output).items():
        yield Row("`hit`, `memory://`, fixed-window", ours, f"{name} (Node)", theirs)
