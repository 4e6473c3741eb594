"""Collects the uses of the parameters into layers, with their biases and roles."""
