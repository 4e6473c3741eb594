"""Each example's gradient, read from the rows of the layers."""
