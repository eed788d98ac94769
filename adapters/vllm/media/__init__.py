"""Images, video and prompt embeddings, from the request to the worker."""
