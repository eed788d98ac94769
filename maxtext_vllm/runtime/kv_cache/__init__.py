"""The KV cache: its layout, its arrays and each sequence's pages."""
