"""The methods that leave a simpler convolution, one to a file."""
