"""Rate limiting for a FastMCP server."""

from __future__ import annotations

import asyncio
from contextlib import suppress
from importlib import import_module
from typing import Any, Unpack

from tidegate.errors import needs_extra
from tidegate.gate import Options, Rules, Ticket, invocation_gate
from tidegate.runtime.io import AWAITING

with needs_extra("fastmcp"):
    from fastmcp.server.dependencies import get_http_request
    from fastmcp.server.middleware import CallNext, Middleware, MiddlewareContext
    from fastmcp.server.providers.addressing import parse_hashed_backend_name
    from fastmcp.tools import ToolResult
    from mcp import MCPError, types

from tidegate.integrations.mcp import MCPCall

__all__ = ["RateLimitMiddleware"]

_LOOK_EVERY = 1.0


class RateLimitMiddleware(Middleware):
    """Decides on each call of a tool, prompt or resource. It goes in `FastMCP(middleware=)`."""

    def __init__(self, rules: Rules | None = None, **options: Unpack[Options]) -> None:
        self._gate = invocation_gate(rules, **options)
        self._tasks: dict[str, _BackgroundTask] = {}

    async def __call__(self, context: MiddlewareContext[Any], call_next: CallNext[Any, Any]) -> Any:
        match context.message:
            case {"taskId": str(task_id)} if task := self._tasks.get(task_id):
                result = await call_next(context)
                await task.close_if_ended()  # so a client that hears of the end finds its slot free
                return result
            case types.CallToolRequestParams(name=name, arguments=arguments):
                # An app's tool also answers to a hash, followed by its name before any namespace.
                if (hashed := parse_hashed_backend_name(name)) and context.fastmcp_context:
                    tool = await context.fastmcp_context.fastmcp.get_tool_by_hash(*hashed)
                    name = tool.name if tool else hashed[1]
                path = f"/tools/{name}"
            case types.GetPromptRequestParams(name=name, arguments=arguments):
                path = f"/prompts/{name}"
            case types.ReadResourceRequestParams(uri=uri):
                path, arguments = "/resources", {"uri": uri}
            case _:
                return await call_next(context)
        try:
            request = get_http_request()
        except RuntimeError:  # as over stdio
            request = None
        call = MCPCall(
            self._gate, path, request, arguments=arguments or {}, context=context.fastmcp_context
        )

        async def run_or_submit(context: MiddlewareContext[Any]) -> Any:
            result = await call_next(context)
            if call.ticket.owes and getattr(result, "result_type", None) == "task":
                task = _BackgroundTask(call.context.fastmcp, result.task_id, call.ticket)
                self._tasks[task.id], call.ticket = task, Ticket()
                task.watcher.add_done_callback(lambda _: self._tasks.pop(task.id, None))
            return result

        result = await call.run(context.method, run_or_submit, context)
        is_refusal = isinstance(result, types.CallToolResult)
        return ToolResult.from_mcp_result(result) if is_refusal else result


class _BackgroundTask:
    """It runs under no middleware, perhaps in another process. So its ticket stays open here."""

    def __init__(self, server: Any, task_id: str, ticket: Ticket) -> None:
        self._server, self.id, self._ticket = server, task_id, ticket
        ticket.leave_auto_caps()  # which measure this process's requests
        self.watcher = asyncio.create_task(self._watch())

    async def close_if_ended(self) -> None:
        task = await import_module("fastmcp_tasks.handlers").tasks_get(self._server, self.id)
        if task.status == "completed":
            await self._ticket.finish(AWAITING, 400 if task.result.get("isError") else 200)
        elif task.status in ("failed", "cancelled"):
            await self._ticket.finish(AWAITING, 500 if task.status == "failed" else None)

    async def _watch(self) -> None:
        try:
            with suppress(MCPError):  # the task has expired
                while self._ticket.owes:
                    await self.close_if_ended()
                    await asyncio.sleep(_LOOK_EVERY)
        finally:
            await self._ticket.finish(AWAITING)
