"""Structured output: a finished answer meets its constraint, or the request is refused."""
