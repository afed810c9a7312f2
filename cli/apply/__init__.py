"""The commands that use a trained model: `handgrad predict` and `handgrad sample`."""
