"""The `image` and `video` fronts. They share a chain, whose first stage knows which of the two it can generate."""

from omnitriton.backends.fronts import parsing
from omnitriton.backends.fronts.base import Front, Route
from omnitriton.protocol.topology import IMAGE_CHAIN


class ImageFront(Front):
    name = "image"
    chains = (IMAGE_CHAIN,)

    def route(self, inputs: parsing.Inputs) -> Route:
        return Route(IMAGE_CHAIN, parsing.diffusion(inputs, "image"))


class VideoFront(Front):
    name = "video"
    chains = (IMAGE_CHAIN,)

    def route(self, inputs: parsing.Inputs) -> Route:
        return Route(IMAGE_CHAIN, parsing.diffusion(inputs, "video"))
