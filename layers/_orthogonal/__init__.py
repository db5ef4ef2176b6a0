"""Orthogonal convolutions: the operator, its spectrum, losses and an exact layer."""
