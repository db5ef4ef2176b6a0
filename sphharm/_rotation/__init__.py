"""Wigner matrices and the rotation of coefficients."""
