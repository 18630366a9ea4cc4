"""The Worker of cloudflare/, on Cloudflare's own runtime."""

import json
import os
import tempfile
from pathlib import Path

from tests.support.processes import ROOT, TOOLS, Process, free_port

TOKEN = "token-for-tests-0123456789abcdef"


def workerd_binary():
    found = sorted(TOOLS.glob("node_modules/@cloudflare/workerd-*/bin/workerd"))
    assert found, "workerd is not installed; scripts/test installs it"
    return found[0]


class Workerd(Process):
    """Use as `with Workerd() as server:`, then `server.url` or `server.kv_url`.

    State lasts over `kill()` and `start()`. `wrapper` is a script that is served in the
    Worker's place, and finds it as `worker` and `RealRecord`.
    """

    def __init__(self, token=TOKEN, wrapper=None):
        self._directory = tempfile.TemporaryDirectory(prefix="tidegate-workerd-")
        home = Path(self._directory.name)
        self.state = home / "state"
        source = (ROOT / "cloudflare/worker.js").read_text()
        if wrapper:
            # Without a bundler, workerd takes one module only.
            source = source.replace("export default", "const worker =")
            source = source.replace("export class TidegateRecord", "class RealRecord")
            source += wrapper.read_text()
        (home / "worker.js").write_text(source)
        config = json.loads((ROOT / "cloudflare/wrangler.json").read_text())
        (home / "wrangler.json").write_text(json.dumps(config | {"no_bundle": True}))
        (home / "secrets").write_text("" if token is None else f"TIDEGATE_TOKEN={token}\n")

        port = free_port()
        self.address = f"127.0.0.1:{port}"
        self.url = f"cloudflare+http://:{token}@{self.address}"
        self.kv_url = f"cloudflare-kv+http://:{token}@{self.address}"
        command = [workerd_binary(), "serve", "--experimental", "wrangler.json"]
        command += ["-s", f"http={self.address}", "--data-dir", self.state, "--env-file", "secrets"]
        super().__init__(command, port, cwd=home, env={"PATH": os.environ["PATH"]})

    def __exit__(self, *_):
        # A polite stop would wait for the clients' idle connections.
        self.kill()
        self._directory.cleanup()
