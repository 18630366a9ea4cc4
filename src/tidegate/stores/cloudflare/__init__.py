"""Stores on Cloudflare, all served by the Worker in the repository's cloudflare/ directory."""
