"""The rule engine, and one thin module for each web framework."""
