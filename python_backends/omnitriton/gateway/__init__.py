"""The HTTP server in front of Triton. It is thin, and imports no torch."""
