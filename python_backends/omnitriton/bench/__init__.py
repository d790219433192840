"""A load generator that times what a listener would notice."""
