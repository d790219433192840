"""Models that hear, see and speak, served by Triton Inference Server. `omnitriton.client` is the public Python API."""

__version__ = "0.1.0"
