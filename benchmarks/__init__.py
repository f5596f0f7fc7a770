"""Benchmarks that need more than the package: peers, recorded data, or a model to train."""
