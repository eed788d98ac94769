"""The trainer's side of an engine: starting one, and sending it weights."""
