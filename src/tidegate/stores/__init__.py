"""Atomicity, time and expiry: one module for each place that counters can live."""
