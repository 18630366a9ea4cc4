"""One pacing policy, and one thin module for each HTTP client."""
