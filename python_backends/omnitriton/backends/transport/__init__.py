"""Envelopes between fronts and stages, and Triton's utilities."""
