"""Turns logits into tokens and log-probabilities, on the device."""
