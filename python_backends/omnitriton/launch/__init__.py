"""Finds Triton, writes a model repository for it, and runs it."""
