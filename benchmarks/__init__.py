"""Benchmarks that drive Hidden Decoding servers over HTTP. Run `python -m benchmarks --help`."""
