"""Paced HTTP clients: one pacing policy, then one thin module for each client library."""

from tidegate.clients.deadlines import deadline

__all__ = ["deadline"]
