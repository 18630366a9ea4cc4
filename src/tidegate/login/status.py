"""How a user stands, for support staff."""

from __future__ import annotations

import math
import time
from typing import NamedTuple

from tidegate.algorithms.tallies import BY_BLOCK, BY_FAILURES, BY_FLIGHT
from tidegate.login.guesses import ACCOUNT, ADDRESS, PAIR, USER, Standing
from tidegate.runtime.clock import SECOND

_WHO = {
    USER: "this user, at every address",
    PAIR: "this user at one address",
    ACCOUNT: "this user, except at remembered addresses",
    ADDRESS: "this address, except for users remembered there",
}
_WHY = {
    BY_BLOCK: "blocked",
    BY_FAILURES: "too many failures",
    BY_FLIGHT: "too many guesses in flight",
}


class LoginStatus(NamedTuple):
    """Truthy when a login would be let through. It speaks for the layer with the longest wait."""

    allowed: bool
    layer: str | None
    reason: str | None
    retry_after: float
    until: float | None
    failures: int
    account_failures: int
    address_failures: int
    blocked_addresses: int
    remembered: bool
    degraded: bool

    def __bool__(self) -> bool:
        return self.allowed

    def __str__(self) -> str:
        if self.layer is None or self.reason is None or self.until is None:
            return "allowed"
        until = time.strftime("%Y-%m-%d %H:%M:%S UTC", time.gmtime(math.ceil(self.until)))
        return f"refused until {until}: {_WHY[self.reason]} ({_WHO[self.layer]})"


def make_status(user: Standing, address: Standing, degraded: bool) -> LoginStatus:
    binding = address if address.wait > user.wait and not user.remembered else user
    wait, layer, reason = binding.wait, binding.layer, binding.reason
    return LoginStatus(
        allowed=not wait,
        layer=layer or None,
        reason=reason or None,
        retry_after=wait / SECOND,
        until=(binding.now + wait) / SECOND if wait else None,
        failures=user.failures,
        account_failures=user.account_failures,
        address_failures=address.failures,
        blocked_addresses=user.blocked_pairs,
        remembered=user.remembered,
        degraded=degraded,
    )
