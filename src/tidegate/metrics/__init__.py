"""Prometheus and OpenTelemetry metrics, built on the decision hook. No label holds a key."""
