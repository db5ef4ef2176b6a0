"""Batches of molecules, XYZ files, and multipole expansions."""
