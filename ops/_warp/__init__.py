"""Sampling an image at given points."""
