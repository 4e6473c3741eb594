"""The Laplace posterior: its curvature, its evidence and its predictions."""
