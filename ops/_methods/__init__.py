"""The one mechanism by which every operator gets its method."""
