"""Turns image files and arrays into a model's input, for `models` and `cli` alike. Nothing here is public."""
