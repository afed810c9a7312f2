"""What every family of operators shares."""
