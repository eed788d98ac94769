"""The transformer: what it computes, its layers and blocks, and the batches that they see."""
