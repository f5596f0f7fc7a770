"""The kernels that move rows and multiply nothing: sort, scatter, quantise and combine."""
