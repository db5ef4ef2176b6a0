"""The Clebsch-Gordan product: its channels, tables, kernels and layers."""
