"""Windows as channels, and back."""
