"""Patches of what reads a request and writes its answer."""
