"""The layers of the Spherical CNN."""
