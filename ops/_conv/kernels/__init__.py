"""The methods that end a chain, one to a file."""
