"""Vision towers, which turn the pixels of an image into embeddings for the decoder."""
