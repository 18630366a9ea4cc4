"""Redis and Valkey: one server, a Sentinel group or a Cluster."""

from tidegate.stores.redis.store import RedisStore

__all__ = ["RedisStore"]
