"""Models that give embeddings or scores, in place of logits."""
