"""Reads a trainer's live state."""
