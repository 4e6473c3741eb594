"""Training: the step, its size, the update rules and the optax transformation."""
