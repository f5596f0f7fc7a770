"""The GEMM kernels for sm_90. Nothing outside this package knows of wgmma."""
