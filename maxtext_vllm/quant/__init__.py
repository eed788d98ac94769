"""The formats that a matrix is served in, each a `LinearMethod`."""
