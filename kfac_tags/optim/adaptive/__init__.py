"""How the natural rule chooses its own step size, momentum and damping."""
