"""Runs a draft model or head beside its target."""
