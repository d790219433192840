"""The maths that families share, written over a small set of operations that each have a fused twin."""
