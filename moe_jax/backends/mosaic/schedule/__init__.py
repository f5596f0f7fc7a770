"""How a GEMM is cut into work tiles, and which CTA takes which, when."""
