"""Rate limiting for HTTP: one rule engine, and a thin layer for each kind of app."""

from tidegate.web.request import Request, client_ip, decision_for
from tidegate.web.rules import Rule, header

__all__ = ["Request", "Rule", "client_ip", "decision_for", "header"]
