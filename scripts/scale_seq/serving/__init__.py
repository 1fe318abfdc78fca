"""Starting sglang's server, for `draft`, `make serve`, the tests and the benchmarks."""
