"""Benchmarks for one GPU. They have random weights of published shapes, and download nothing."""
