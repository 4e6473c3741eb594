"""Follows each parameter to its uses, and finds the layers of any model."""
