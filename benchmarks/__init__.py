"""Speed, memory and quality, each measured beside a peer. See docs/benchmarks.md."""
