"""Compare hiersql with its peers on the same data and thread count. docs/benchmarks.md gives the method."""
