"""The thread pool that runs CPU kernels, and the limits on BLAS's threads."""
