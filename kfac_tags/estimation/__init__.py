"""From a loss and a batch to the rows of each layer, and to their sums."""
