"""Layouts and bases of coefficients, their spectra, and converters to other libraries."""
