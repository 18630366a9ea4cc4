"""Rates, decisions and the objects that users call."""
