"""Convolution and pooling of images: window geometry, compute kernels and primitives."""
