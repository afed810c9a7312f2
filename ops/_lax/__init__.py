"""Puts code that was written for `jax.lax` on these operators."""
