"""What is known of a loss for one shape of its arguments, without running it."""
