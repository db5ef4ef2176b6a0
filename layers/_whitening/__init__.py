"""Whitening and network deconvolution: patch statistics, inverse square roots and layers."""
