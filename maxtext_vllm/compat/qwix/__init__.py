"""What we read of Qwix's private state."""
