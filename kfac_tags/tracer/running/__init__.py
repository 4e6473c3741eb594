"""The interpreter, and what it needs to run any graph in either mode of differentiation."""
