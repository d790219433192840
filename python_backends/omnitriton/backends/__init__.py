"""The Triton side: fronts, stages, and the envelopes between them. Nothing else imports Triton's utilities."""
