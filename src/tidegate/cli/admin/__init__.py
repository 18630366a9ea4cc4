"""Looking at and changing what a live store holds about one client."""
