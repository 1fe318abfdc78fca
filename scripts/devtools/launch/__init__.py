"""`make serve`."""
