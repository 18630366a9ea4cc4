"""Limits as FastAPI dependencies."""

from tidegate.errors import needs_extra

with needs_extra("fastapi"):
    from fastapi import FastAPI

from tidegate.web import starlette
from tidegate.web.fastapi import openapi
from tidegate.web.fastapi.dependencies import limit, limit_messages
from tidegate.web.starlette import find_limits

__all__ = ["find_limits", "limit", "limit_messages"]

starlette.extend(FastAPI)
openapi.extend()
