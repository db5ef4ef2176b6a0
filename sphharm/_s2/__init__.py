"""Transforms between samples on the sphere and spherical-harmonic coefficients."""
