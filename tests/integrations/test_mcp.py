"""The MCP SDK and FastMCP, each through the SDK's client."""

import asyncio
import os
import re
import sys
from types import SimpleNamespace

import fastmcp
import httpx2
import pytest
from fastmcp.server.auth import AccessToken, TokenVerifier
from fastmcp.server.middleware import MiddlewareContext
from fastmcp.server.providers.addressing import hashed_backend_name
from mcp import Client, MCPError, StdioServerParameters
from mcp.client.stdio import stdio_client
from mcp.client.streamable_http import streamable_http_client
from mcp.server.auth.settings import AuthSettings
from mcp.server.mcpserver import MCPServer
from mcp.types import CallToolRequestParams
from pydantic import BaseModel

from tests.integrations.protocols import for_fastmcp, for_mcp, is_free, on_uvicorn, until
from tests.support.redis import RedisServer
from tests.support.stores import opened
from tidegate import Rule

BOTH = pytest.mark.parametrize("kind", ["mcp", "fastmcp"])
OVER_STDIO = """
from tidegate.integrations.{kind} import RateLimitMiddleware
{imports}

server = Server("test", middleware=[RateLimitMiddleware("3/day", store="memory://")])
server.tool("tool")(lambda: "done")
server.prompt("prompt")(lambda: "done")
server.resource("test://page", name="page")(lambda: "done")
server.run()
"""
IMPORTS = {
    "mcp": "from mcp.server.mcpserver import MCPServer as Server",
    "fastmcp": "from fastmcp import FastMCP as Server",
}


class Verifier(TokenVerifier):
    async def verify_token(self, token):
        return AccessToken(token=token, client_id="app", scopes=[], subject=token.split("-")[0])


def server_with(kind, rules, tool, authenticates=False, **options):
    verifier = Verifier() if authenticates else None
    if kind == "fastmcp":
        limits = for_fastmcp.RateLimitMiddleware(rules, **options)
        server = fastmcp.FastMCP("test", middleware=[limits], auth=verifier)
    else:
        auth = verifier and AuthSettings(issuer_url="http://127.0.0.1", resource_server_url=None)
        limits = for_mcp.RateLimitMiddleware(rules, **options)
        server = MCPServer("test", middleware=[limits], auth=auth, token_verifier=verifier)
    server.tool("tool")(tool)
    return server


def connect(server, **options):
    return (Client if isinstance(server, MCPServer) else fastmcp.Client)(server, **options)


@BOTH
async def test_stdio_is_one_client_whose_handshake_pings_and_listings_are_free(kind, tmp_path):
    program = ["-c", OVER_STDIO.format(kind=kind, imports=IMPORTS[kind])]
    parameters = StdioServerParameters(command=sys.executable, args=program, env=dict(os.environ))
    with (tmp_path / "log").open("w") as log:
        async with Client(stdio_client(parameters, log), mode="legacy") as client:
            await client.call_tool("tool")
            await client.get_prompt("prompt")
            await client.read_resource("test://page")
            refused = await client.call_tool("tool")
            assert refused.is_error
            assert re.fullmatch(
                r"rate limit exceeded, retry in \d+ seconds", refused.content[0].text
            )
            for asking in client.get_prompt("prompt"), client.read_resource("test://page"):
                with pytest.raises(MCPError, match=r"retry in \d+ seconds") as raised:
                    await asking
                assert raised.value.code == 429
            await client.session.send_ping()
            assert len((await client.list_tools()).tools) == 1
    assert "proxy" not in (tmp_path / "log").read_text()


@BOTH
@pytest.mark.parametrize("mode", ["auto", "legacy"])
async def test_a_key_function_sees_the_user_and_the_arguments(kind, mode):
    def key(request):
        return f"{request.access_token.subject} {request.arguments['site']}"

    def tool(site: str) -> str:
        return site

    server = server_with(kind, Rule("sites", "1/day", key=key), tool, authenticates=True)
    app = server.http_app() if kind == "fastmcp" else server.streamable_http_app()
    refused = []
    async with on_uvicorn(app) as url, httpx2.AsyncClient(trust_env=False, timeout=60) as http:
        for token, sites in ("ann-1", "ab"), ("bob-1", "a"), ("ann-2", "ac"):
            http.headers = {"Authorization": f"Bearer {token}"}
            transport = streamable_http_client(f"{url}/mcp", http_client=http)
            async with Client(transport, mode=mode) as client:
                for site in sites:
                    refused.append((await client.call_tool("tool", {"site": site})).is_error)
    assert refused == [False, False, False, True, False]


@BOTH
async def test_a_cancelled_call_frees_its_slots_on_a_remote_store(kind):
    async def tool() -> str:
        running.set()
        await asyncio.Event().wait()

    def are_free():
        return all(is_free(name, "unknown", store) for name in "ab")

    running, rules = asyncio.Event(), [Rule(name, concurrency=1, lease="1h") for name in "ab"]
    with RedisServer() as redis, opened(redis.url) as store:
        async with connect(server_with(kind, rules, tool, store=store), mode="legacy") as client:
            calling = asyncio.create_task(client.call_tool("tool"))
            await running.wait()
            assert not are_free()
            calling.cancel()
            await until(are_free)


@pytest.fixture
def tasks(monkeypatch):
    """Stands for fastmcp-tasks, each release of which needs one exact release of FastMCP."""

    class Task(BaseModel):
        result_type: str = "task"
        task_id: str
        status: str = "working"
        result: dict | None = None

    class Tasks(dict):
        async def submit(self, context):
            return self.setdefault(str(len(self)), Task(task_id=str(len(self))))

        async def tasks_get(self, server, task_id):
            if not self[task_id]:
                raise MCPError(-32602, "not found")
            return self[task_id]

        async def call(self, limits):
            message, context = CallToolRequestParams(name="a"), SimpleNamespace(fastmcp=None)
            call = MiddlewareContext(message=message, method="tools/call", fastmcp_context=context)
            result = await limits(call, self.submit)
            return result if isinstance(result, Task) else None

        async def poll(self, limits, task):
            call = MiddlewareContext(message={"taskId": task.task_id}, method="tasks/get")
            await limits(call, lambda _: self.tasks_get(None, task.task_id))

    monkeypatch.setitem(sys.modules, "fastmcp_tasks.handlers", tasks := Tasks())
    return tasks


@pytest.mark.parametrize("ending", ["completed", "failed", "cancelled"])
async def test_a_background_task_holds_its_slot_until_its_client_hears_of_the_end(tasks, ending):
    limits = for_fastmcp.RateLimitMiddleware(Rule("a", concurrency=1))
    task = await tasks.call(limits)
    for task.status in "working", "input_required":
        await tasks.poll(limits, task)
        assert not await tasks.call(limits)
    task.status, task.result = ending, {}
    await tasks.poll(limits, task)
    assert await tasks.call(limits)


@pytest.mark.parametrize("expires", [False, True])
async def test_a_background_task_that_nobody_polls_frees_its_slot(tasks, monkeypatch, expires):
    monkeypatch.setattr(for_fastmcp, "_LOOK_EVERY", 0.001)
    limits = for_fastmcp.RateLimitMiddleware(Rule("a", concurrency=1, lease="1h"))
    task = await tasks.call(limits)
    assert not await tasks.call(limits)
    tasks[task.task_id] = None if expires else task.model_copy(update={"status": "failed"})
    await until(lambda: not limits._tasks)
    assert await tasks.call(limits)


@pytest.mark.parametrize("fails", [False, True])
async def test_a_background_task_is_counted_by_how_it_ends(tasks, fails):
    limits = for_fastmcp.RateLimitMiddleware(Rule("a", "1/day", count="failures"))
    task = await tasks.call(limits)
    assert not await tasks.call(limits)
    task.status, task.result = "completed", {"isError": fails}
    await tasks.poll(limits, task)
    assert (await tasks.call(limits) is None) == fails


async def test_fastmcps_hashed_name_for_a_tool_is_under_the_tools_rule():
    app, child = fastmcp.FastMCPApp("app"), fastmcp.FastMCP("child")
    app.tool("save")(lambda: "done")
    child.add_provider(app)
    server = server_with("fastmcp", Rule("a", "1/day", path="/tools/shop_save"), lambda: "done")
    server.mount(child, namespace="shop")
    name = hashed_backend_name("app", "save")
    assert [(await server.call_tool(name)).is_error for _ in range(2)] == [False, True]
