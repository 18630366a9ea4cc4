"""The in-memory Python peers, each set up to give a full decision as fast as it can."""

import limits
import throttled
from limits import storage, strategies

# throttled-py's GCRA is a token bucket by another name.
_THROTTLED = {
    "token-bucket": ("gcra", "token_bucket"),
    "fixed-window": ("fixed_window",),
    "sliding-window": ("sliding_window",),
    "leaky-bucket": ("leaking_bucket",),
}
_LIMITS = {
    "fixed-window": strategies.FixedWindowRateLimiter,
    "sliding-window": strategies.SlidingWindowCounterRateLimiter,
    "sliding-log": strategies.MovingWindowRateLimiter,
}
_PER = {"minute": throttled.per_min, "hour": throttled.per_hour, "day": throttled.per_day}


def throttled_limiter(using, limit, period, module=throttled):
    store = module.MemoryStore(options={"MAX_SIZE": 20_000_000})
    return module.Throttled(using=using, quota=_PER[period](limit), store=store)


def throttled_hit(using, limit, period):
    return throttled_limiter(using, limit, period).limit


def limits_hit(strategy, limit, period):
    limiter, item = strategy(storage.MemoryStorage()), limits.parse(f"{limit}/{period}")
    return lambda key: (limiter.hit(item, key), limiter.get_window_stats(item, key))


def memory_peers(algorithm, limit, period="minute"):
    """Return each peer's hit function for `algorithm`, by name."""
    hits = {
        f"throttled-py {using}": throttled_hit(using, limit, period)
        for using in _THROTTLED.get(algorithm, ())
    }
    if algorithm in _LIMITS:
        hits["limits"] = limits_hit(_LIMITS[algorithm], limit, period)
    return hits
