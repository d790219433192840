"""Configs at the published shapes, and tiny checkpoints."""
