"""Real servers on loopback, with the default store and their default settings."""

import asyncio
import os
import resource
import shutil
import socket
import subprocess
import sys
from collections import Counter
from contextlib import closing

import aiohttp
import httpx
import pytest

from tests.support.processes import ROOT, Process, free_port, program, wait_until
from tests.support.redis import RedisServer
from tidegate import Limiter, open_store

ENVIRONMENT = {name: value for name, value in os.environ.items() if name != "TIDEGATE_STORE"}
ENVIRONMENT["PYTHONPATH"] = str(ROOT)
UVICORN = "uvicorn tests.web.served:asgi_app --port {port}"
GUNICORN = "gunicorn tests.web.served:wsgi_app --bind 127.0.0.1:{port}"
# It gives a connection only `--keep-alive` seconds for its first request, too few on a busy host.
GEVENT = GUNICORN + " --worker-class gevent --keep-alive 60"
WHERE = "from tidegate import open_store; print(open_store('local://').path)"


@pytest.fixture
def serve(tmp_path):
    """The default store belongs to the working directory, so each test has its own."""

    def start(command, **variables):
        port = free_port()
        arguments = [sys.executable, "-m", *command.format(port=port).split()]
        environment = {**ENVIRONMENT, "HOME": str(tmp_path), **variables}
        return Process(arguments, port, cwd=tmp_path, env=environment)

    yield start
    environment = {**ENVIRONMENT, "HOME": str(tmp_path)}
    store = subprocess.check_output([sys.executable, "-c", WHERE], cwd=tmp_path, env=environment)
    shutil.rmtree(store.strip(), ignore_errors=True)


def at_once(port, path, count):
    async def fetch(session):
        async with session.get(f"http://127.0.0.1:{port}{path}") as response:
            return response.status, await response.text()

    async def fetch_all():
        connector = aiohttp.TCPConnector(limit=0, force_close=True)
        async with aiohttp.ClientSession(connector=connector) as session:
            return await asyncio.gather(*(fetch(session) for _ in range(count)))

    return asyncio.run(fetch_all())


def wait_for_workers(server, count):
    workers = set()

    def all_have_answered():
        workers.update(text for _, text in at_once(server.port, "/", 40))
        return len(workers) == count

    server.wait_for(all_have_answered)


@pytest.mark.parametrize(
    "command",
    [UVICORN, GUNICORN, GUNICORN + " --preload", GEVENT],
    ids=["uvicorn", "gunicorn", "preload", "gevent"],
)
def test_four_workers_admit_exactly_the_limit_and_a_restart_frees_nobody(serve, command):
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, 4096)), hard))
    with serve(command + " --workers 4") as server:
        wait_for_workers(server, 4)
        statuses = Counter(status for status, _ in at_once(server.port, "/day", 1000))
        server.kill()
    assert statuses == {200: 100, 429: 900}
    with serve(command + " --workers 1") as server:
        assert {status for status, _ in at_once(server.port, "/day", 20)} == {429}


NGINX = """
daemon off;
master_process off;
pid nginx.pid;
events {}
http {
    access_log off;
    client_body_temp_path body;
    proxy_temp_path proxy;
    fastcgi_temp_path fastcgi;
    uwsgi_temp_path uwsgi;
    scgi_temp_path scgi;
    server {
        listen 127.0.0.1:%d;
        location / {
            proxy_pass http://127.0.0.1:%d;
            %s
        }
    }
}
"""


APPEND = "proxy_set_header X-Forwarded-For $proxy_add_x_forwarded_for;"


def nginx(directory, port, upstream, line):
    (directory / "nginx.conf").write_text(NGINX % (port, upstream, line))
    return Process([program("nginx"), "-p", directory, "-c", "nginx.conf", "-e", "stderr"], port)


def test_behind_a_bare_nginx_a_client_cannot_choose_its_address(serve, tmp_path):
    port = free_port()
    with serve(UVICORN) as server, nginx(tmp_path, port, server.port, ""):
        forged = [{"X-Forwarded-For": f"192.0.2.{n}"} for n in range(5)]
        replies = [httpx.get(f"http://127.0.0.1:{port}/two", headers=h, timeout=30) for h in forged]
        assert [reply.status_code for reply in replies] == [200, 200, 429, 429, 429]
        assert 'set trusted_proxies="loopback"' in server.output()


def test_hits_that_redis_missed_are_recorded_before_uvicorn_ends(serve):
    with RedisServer() as redis, serve(UVICORN, TIDEGATE_STORE=redis.url) as server:
        with httpx.Client(base_url=f"http://127.0.0.1:{server.port}", timeout=30) as client:
            client.get("/day")
            redis.freeze()
            assert {client.get("/day").status_code for _ in range(50)} == {200}
            redis.thaw()
        server.stop()
        with closing(open_store(redis.url, timeout=20)) as store:
            assert Limiter("day", "100/day", store=store).peek("127.0.0.1").remaining == 49


@pytest.mark.parametrize(
    "command",
    [UVICORN, UVICORN + " --forwarded-allow-ips=*", UVICORN + " --no-proxy-headers", GUNICORN],
    ids=["uvicorn-rewriting", "uvicorn-believing-all", "uvicorn", "gunicorn"],
)
def test_behind_nginx_a_client_can_forge_neither_address_nor_path(serve, tmp_path, command):
    port = free_port()

    def get(source, path, forged):
        with httpx.Client(transport=httpx.HTTPTransport(local_address=source)) as client:
            headers = {"X-Forwarded-For": forged, "X_Forwarded_For": forged}
            return client.get(f"http://127.0.0.1:{port}{path}", headers=headers, timeout=30)

    server = serve(command, TRUSTED_PROXIES="127.0.0.1")
    with server, nginx(tmp_path, port, server.port, APPEND):
        paths = ["/two", "/%74wo", "//two/"]
        replies = [get("127.0.0.2", path, f"192.0.2.{n}") for n, path in enumerate(paths)]
        other = get("127.0.0.3", "/two", "127.0.0.2")
    assert [reply.status_code for reply in replies] == [200, 200, 429]
    assert int(replies[2].headers["Retry-After"]) > 40_000
    assert other.text.split()[1] == "127.0.0.3"


@pytest.mark.parametrize("command", [UVICORN, GEVENT], ids=["uvicorn", "gevent"])
def test_a_client_that_hangs_up_in_the_queue_never_reaches_the_app(serve, command):
    with serve(command) as server, httpx.Client(timeout=30) as client:
        url = f"http://127.0.0.1:{server.port}/queue"
        client.get(f"{url}/first")
        with socket.create_connection(("127.0.0.1", server.port)) as connection:
            connection.sendall(
                b"POST /queue/gone HTTP/1.1\r\nHost: x\r\nContent-Length: 2\r\n\r\nhi"
            )
        assert client.get(f"{url}/last").status_code == 200
        wait_until(lambda: "reached /queue/last" in server.output(), "the last request")
        assert "reached /queue/gone" not in server.output()
        assert "Traceback" not in server.output()


def test_the_demo(serve):
    with serve("uvicorn examples.demo:app --port {port}") as server:
        url = f"http://127.0.0.1:{server.port}"
        assert httpx.get(url, timeout=30).json()["remaining"] == 19
        assert httpx.get(f"{url}/search?q=eb", timeout=30).json()["results"] == ["ebb"]
        assert 429 in dict(at_once(server.port, "/search", 10))
        assert httpx.get(f"{url}/health", timeout=30).status_code == 200


def test_a_wrong_option_stops_a_starlette_app_from_starting(tmp_path):
    (tmp_path / "main.py").write_text(
        "import fastapi\n"
        "from tidegate.web.asgi import RateLimitMiddleware\n"
        "app = fastapi.FastAPI()\n"
        "app.add_middleware(RateLimitMiddleware, rules='100/minuet')\n"
    )
    command = [sys.executable, "-m", "uvicorn", "main:app", "--port", str(free_port())]
    ended = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=60)
    assert "minuet" in ended.stderr and "startup failed" in ended.stderr
