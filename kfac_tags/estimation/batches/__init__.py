"""Runs the passes on all parts of a batch, in micro-batches and on devices."""
