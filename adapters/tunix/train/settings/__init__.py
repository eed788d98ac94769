"""The settings of each training command."""
