"""Repositories of format 1 import this name from here."""

from omnitriton.backends.fronts.live import LiveFront

__all__ = ["LiveFront"]
