"""The measurements behind `moe-jax bench` and benchmarks/. Not part of the public interface."""
