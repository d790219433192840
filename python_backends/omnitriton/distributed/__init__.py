"""A stage's ranks, and the one RPC between them."""
