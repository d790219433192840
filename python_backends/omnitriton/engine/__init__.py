"""Continuous batching for every autoregressive stage and for the codec. It knows no family."""
