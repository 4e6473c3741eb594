"""The forward pass, and the backward passes and tangents that share it."""
