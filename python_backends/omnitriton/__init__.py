"""Models that hear, see, speak and draw, on Triton Inference Server. README.md says what is public."""

__version__ = "0.1.0"
