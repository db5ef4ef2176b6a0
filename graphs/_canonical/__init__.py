"""The kernels that find the canonical order of a receptive field."""
