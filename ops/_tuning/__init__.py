"""Shows the methods that a function gets, and times the others that it could get."""
