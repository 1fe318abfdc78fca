"""What the Makefile runs: set-up, serving, linting and locking. Not part of the package."""
