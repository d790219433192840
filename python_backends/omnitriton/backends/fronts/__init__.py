"""The public models that send requests down a chain. A repository's model.py files import them from here."""

from omnitriton.protocol.lazy import lazy_exports

__getattr__ = lazy_exports(
    {
        "ChatFront": "omnitriton.backends.fronts.speech",
        "SpeechFront": "omnitriton.backends.fronts.speech",
        "TranscribeFront": "omnitriton.backends.fronts.speech",
        "LiveFront": "omnitriton.backends.fronts.live",
        "ImageFront": "omnitriton.backends.fronts.diffusion",
        "VideoFront": "omnitriton.backends.fronts.diffusion",
    }
)
