# Compiled by mypyc.
"""Noticing that a refused address is not one client, but a proxy that nobody declared."""

from __future__ import annotations

from time import monotonic
from typing import Final, final

from tidegate.runtime.cache import Cache
from tidegate.runtime.log import log
from tidegate.runtime.setup_faults import UNDECLARED_PROXY, report_fault

_HOUR: Final = 3600.0
_SEND_THE_HEADER: Final = (
    "The proxy must send X-Forwarded-For; nginx needs "
    "`proxy_set_header X-Forwarded-For $proxy_add_x_forwarded_for;`."
)


def how_to_declare(setting: str, in_code: bool = False) -> str:
    variable = "" if in_code else f", or TIDEGATE_TRUSTED_PROXIES={setting} in the environment"
    value = setting if setting.isdecimal() else f'"{setting}"'
    return f"If it is your proxy, set trusted_proxies={value}{variable}. {_SEND_THE_HEADER}"


def how_to_forward(header: str) -> str:
    fix = _SEND_THE_HEADER if header == "x-forwarded-for" else f"It must send {header}."
    return f"It is a trusted proxy, but did not name its client. {fix}"


@final
class ProxyAlarm:
    """Whoever works out an address says whether it is suspect. A refusal then sounds the alarm."""

    def __init__(self) -> None:
        self.advice: Cache[str, str] = Cache(4096)
        """By key, what to do about a suspect. It is empty for one that proved to be a client."""
        self.clients: Cache[str, bool] = Cache(16_384)
        """By key, whether the proxy settings showed a suspect's latest request to be its own."""
        self.quiet_until = 0.0

    def advise(self, key: str, advice: str) -> None:
        if self.advice.get(key) != advice:
            self.advice.put(key, advice)

    def vouch(self, key: str, is_client: bool) -> None:
        if self.clients.get(key) is not is_client:
            self.clients.put(key, is_client)

    def is_client(self, key: str) -> bool:
        return self.clients.get(key, False)

    def suspect(self, key: str, entry: str) -> None:
        """Suspect an address that the app passed in, unless a web layer knows better."""
        if key not in self.advice:
            self.advise(key, f"{how_to_declare(entry)} Take the address from client_ip(request).")

    def note_refusal(self, key: str) -> None:
        advice = self.advice.get(key)
        if not advice:
            return
        report_fault(UNDECLARED_PROXY)
        now = monotonic()
        if now >= self.quiet_until:
            self.quiet_until = now + _HOUR
            log.error(
                "%s is being refused, and looks like a proxy whose clients all share one limit. %s",
                "a peer with no address" if key == "unknown" else key,
                advice,
            )


proxy_alarm: Final = ProxyAlarm()
