"""Blocks of the curvature: their layout, statistics, damping and inverses."""
