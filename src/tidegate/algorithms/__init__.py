"""Pure integer steps and the records they work on. Nothing here has a clock, a lock or I/O."""
