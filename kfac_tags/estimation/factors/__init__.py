"""From the rows of the layers to the sums of their Kronecker factors."""
