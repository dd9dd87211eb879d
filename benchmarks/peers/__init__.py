"""tilefwk beside pypto, Triton and Pallas: python -m benchmarks.peers. See docs/results.md."""
