"""Products, inverses and sums, each computed in the way that suits the platform."""
