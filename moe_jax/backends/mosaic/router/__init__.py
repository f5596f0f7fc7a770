"""The router's kernel: top-k and routing weights in one launch."""
