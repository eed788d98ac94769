"""The training commands: what they share, and a folder for each kind."""
