"""Repositories of format 1 import these names from here."""

from omnitriton.backends.fronts.diffusion import ImageFront, VideoFront

__all__ = ["ImageFront", "VideoFront"]
