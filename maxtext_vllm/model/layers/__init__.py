"""The blocks that every family is built from, named and shaped as MaxText's are."""
