"""Checks and times handgrad on whatever device JAX has. It needs nothing but JAX."""
