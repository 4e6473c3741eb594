"""The orthogonal update. It needs a layout and a gradient, and no loss."""
