# Compiled by mypyc.
"""How a decision came about. Its `flags` are a sum of these."""

from typing import Final

Mode = int
"""How a result was reached: 0 by the store, or a sum of the next three flags."""

DEGRADED: Final = 1
UNAVAILABLE: Final = 2
"""Refused under on_outage="deny"."""
BUSY: Final = 4
"""Refused because a store that answers could not decide the hit in time."""

REFUSED: Final = 8
SHADOWED: Final = 16
"""It would have been refused, but for shadow mode."""
UNCHARGED: Final = 32
"""There is nothing to refund: a peek, a refusal, or a hit that was refunded already."""
RESERVED: Final = 64
"""Charged at a future time, which the caller has to wait for."""
OVERLOADED: Final = 128
"""An automatic cap had no room, which is no fault of the client."""
