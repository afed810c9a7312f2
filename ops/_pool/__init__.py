"""Pooling, and the sums over runs of cells that resizing shares with it."""
