"""Reads users' data. `sources.open_dataset` is the way in."""
