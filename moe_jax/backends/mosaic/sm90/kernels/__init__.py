"""The GEMM kernels. Each but wgrad is an epilogue that runs behind any mainloop."""
