"""Limits as FastAPI dependencies."""

from tidegate.errors import needs_extra

with needs_extra("fastapi"):
    from fastapi import FastAPI, routing

from tidegate.web import starlette
from tidegate.web.fastapi import openapi
from tidegate.web.fastapi.dependencies import limit, limit_messages
from tidegate.web.starlette import find_limits

__all__ = ["find_limits", "limit", "limit_messages"]

starlette.extend(FastAPI)
# Releases without this function copy an included router's routes into the app's own list.
starlette.route_listers.append(getattr(routing, "iter_route_contexts", iter))
openapi.extend()
