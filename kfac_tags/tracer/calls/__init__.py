"""From a user's function and its arguments to a loss of two pytrees that can be traced."""
