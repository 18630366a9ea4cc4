"""Help for testing code that uses Tidegate, and for testing a store of your own."""

from tidegate.testing.clock import FakeClock
from tidegate.testing.isolation import fresh_store

__all__ = ["FakeClock", "fresh_store"]
