"""The transform of SO(3), sampled in Euler angles: sums over degrees, over gamma and over alpha.

Internally, coefficients are *columns*: a matrix with one signal in each column, which holds the
flattened blocks of all degrees in sequence.
"""
