"""Embeddings in place of tokens: the tower that makes them, and the cache that holds them."""
