"""The tiles that `moe-jax tune` found fastest, and the file that keeps them."""
