"""Rate limiting for HTTP: an adapter on the gate for each kind of app."""

from tidegate.gate.keys import header, network
from tidegate.gate.lookup import client_ip, decision_for, ungated_hooks
from tidegate.gate.request import Request
from tidegate.gate.rules import Rule
from tidegate.web.bare_apps import expect_refusal

__all__ = ["Request", "Rule", "client_ip", "decision_for", "header", "network"]

ungated_hooks.append(expect_refusal)
