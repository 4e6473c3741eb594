"""Curvature over a data set, and what it is used for beside training."""
