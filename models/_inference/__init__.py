"""Repeated inference in a VAE, its analyses, and an associative memory."""
