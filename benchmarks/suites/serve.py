"""`tidegate serve` against an empty ASGI app on the same server, and against nginx's limit_req.

Each server has one worker, and wrk asks about 10,000 clients in turn. An admitted client's record
has expired by its next turn, so the store's cleaning is part of the time.
"""

import re
import statistics
import subprocess
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path

from benchmarks.harness import Row
from tests.support import gateways
from tests.support.processes import ROOT, Process, free_port, program

ROUNDS = 7
POLICY = """
[[rules]]
name = "api"
rate = "100000/minute"
path = "/api"

[[rules]]
name = "closed"
rate = "1/day"
path = "/closed"
"""
QUESTIONS = """
local requests, turn = {}, 0
function init(args)
  for n = 1, 10000 do
    local target = args[1] .. "/items/" .. n % 500
    requests[n] = wrk.format("GET", nil, {
      ["X-Original-Method"] = "GET", ["X-Original-URI"] = target,
      ["X-Forwarded-Method"] = "GET", ["X-Forwarded-Uri"] = target,
      ["X-Forwarded-For"] = "198.18." .. math.floor(n / 256) .. "." .. n % 256,
    })
  end
end
function request()
  turn = turn % #requests + 1
  return requests[turn]
end
"""
# `return` would answer before either check ran, so the API is nginx's built-in image.
REAL_IP = "set_real_ip_from 127.0.0.1; real_ip_header X-Forwarded-For;"
LIMIT_REQ = """
limit_req_zone $binary_remote_addr zone=api:10m rate=100000r/m;
server {{
  listen 127.0.0.1:{port};
  location / {{ limit_req zone=api burst=100000 nodelay; empty_gif; }}
}}
"""


async def empty_app(scope, receive, send):
    if scope["type"] == "http":
        start = {"type": "http.response.start", "status": 200}
        await send({**start, "headers": [(b"content-length", b"0")]})
        await send({"type": "http.response.body"})


def empty_server():
    port = free_port()
    code = (
        "import uvicorn; from tidegate.cli.gateway.command import SERVER_OPTIONS; "
        f"uvicorn.run('benchmarks.suites.serve:empty_app', port={port}, **SERVER_OPTIONS)"
    )
    return Process([sys.executable, "-c", code], port, cwd=ROOT)


def microseconds(script, server, path, target):
    url = f"http://127.0.0.1:{server.port}{path}"
    command = [program("wrk"), "-t1", "-c32", "-d1s", "-s", script, url, "--", target]
    output = subprocess.check_output(command, text=True)
    assert ("Non-2xx" not in output) or target == "/closed", output
    return 1e6 / float(re.search(r"Requests/sec:\s*(\S+)", output)[1])


def rows():
    with ExitStack() as stack:
        directory = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        script, policy = directory / "ask.lua", directory / "policy.toml"
        script.write_text(QUESTIONS)
        policy.write_text(POLICY)
        service = stack.enter_context(
            gateways.service(policy, f"local://{directory}/store", "--workers", 1)
        )
        shipped, port = gateways.example("nginx.conf", service.port, 3000)
        shipped = shipped.replace("proxy_pass http://127.0.0.1:3000;", "empty_gif;")
        guarded = stack.enter_context(gateways.nginx(directory, REAL_IP + shipped, port))
        own_config = REAL_IP + LIMIT_REQ.format(port=(port := free_port()))
        own = stack.enter_context(gateways.nginx(directory, own_config, port))
        loads = {
            "empty": (stack.enter_context(empty_server()), "/", "/api"),
            "admitted, for Caddy or Traefik": (service, "/caddy", "/api"),
            "admitted, for nginx, with quota headers": (service, "/nginx", "/api"),
            "refused": (service, "/caddy", "/closed"),
            "auth_request": (guarded, "/api", "/api"),
            "limit_req": (own, "/api", "/api"),
        }
        times = {name: [] for name in loads}
        for _ in range(ROUNDS):
            for name, load in loads.items():
                times[name].append(microseconds(script, *load))
    taken = {name: statistics.median(each) for name, each in times.items()}
    for name in list(loads)[1:4]:
        yield Row(f"serve, {name}", taken[name], "an empty ASGI app", taken["empty"], 0.7)
    yield Row("nginx asking serve", taken["auth_request"], "nginx limit_req", taken["limit_req"])
