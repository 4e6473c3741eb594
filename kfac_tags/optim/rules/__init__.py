"""The update rules, which turn a gradient into a direction. Each has one file."""
