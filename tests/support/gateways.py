"""`tidegate serve`, and real gateways running the shipped configurations on loopback."""

import os
import sys

from tests.support.processes import ROOT, Process, free_port, program

EXAMPLES = ROOT / "examples/gateways"


def service(policy, store, *options):
    port = free_port()
    command = [sys.executable, "-m", "tidegate", "serve", "--policy", policy, "--store", store]
    return Process([*command, "--port", port, *options], port)


def example(name, service_port, api_port):
    """Return a shipped configuration with only its ports changed, and the port that it serves."""
    port = free_port()
    text = (EXAMPLES / name).read_text()
    text = text.replace(":8400", f":{service_port}").replace(":3000", f":{api_port}")
    text = text.replace("listen 8080", f"listen 127.0.0.1:{port}")
    return text.replace(":8080 {", f":{port} {{\n\tbind 127.0.0.1"), port


def nginx(directory, http_block, port):
    kinds = ("client_body", "proxy", "fastcgi", "uwsgi", "scgi")
    temporary = "".join(f"{kind}_temp_path {directory}/{kind};" for kind in kinds)
    config = directory / f"nginx-{port}.conf"
    config.write_text(
        f"daemon off; master_process off; pid {config}.pid; events {{}}\n"
        f"http {{ access_log off; {temporary}\n{http_block}\n}}"
    )
    return Process([program("nginx"), "-e", "stderr", "-p", directory, "-c", config], port)


def caddy(directory, caddyfile, port):
    config = directory / "Caddyfile"
    config.write_text(caddyfile)
    homes = dict.fromkeys(("HOME", "XDG_CONFIG_HOME", "XDG_DATA_HOME"), str(directory))
    return Process([program("caddy"), "run", "--config", config], port, env=os.environ | homes)
