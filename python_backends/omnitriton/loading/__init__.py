"""Checkpoints, weights, tokenizers and the memory plan."""
