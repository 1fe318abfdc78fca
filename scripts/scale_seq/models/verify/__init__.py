"""Compare a running server with a checkpoint."""
