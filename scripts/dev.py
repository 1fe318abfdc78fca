"""The Makefile's entry point. It needs only the standard library."""

from devtools.cli import main

if __name__ == "__main__":
    main()
