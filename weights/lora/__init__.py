"""Reads LoRA adapters, in PEFT's format and in Tunix's."""
