"""Starting sglang's server: for `make serve`, the tests and the benchmarks alike."""
