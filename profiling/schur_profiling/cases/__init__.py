"""The inputs and the calls that benchmarks run."""
