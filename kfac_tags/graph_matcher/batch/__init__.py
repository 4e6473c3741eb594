"""Finds the axis of the examples in each layer and each loss."""
