"""Special functions: spherical harmonics, and Clebsch-Gordan and Wigner tables."""
