"""How the natural rule and SPRING choose their own step size, momentum and damping."""
