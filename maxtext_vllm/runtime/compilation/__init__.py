"""Compiles programs ahead of time, keeps them on disk, and reads what XLA has made of them."""
