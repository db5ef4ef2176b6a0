"""Reading meshes, and projecting them onto the sphere by ray casting."""
