"""`make adopt`: support one more sglang release, if it passes the short real-server set."""
