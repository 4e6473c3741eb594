"""Follows each parameter through its rearrangements to the operations that use it."""
