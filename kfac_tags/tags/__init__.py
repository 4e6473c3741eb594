"""What a layer and a loss are, and the primitives that mark them."""
