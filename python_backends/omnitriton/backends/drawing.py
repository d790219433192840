"""The `image` and `video` fronts. They share a chain, whose first stage knows which of the two it can draw."""

from omnitriton.backends import parsing
from omnitriton.backends.front import Front
from omnitriton.messages import Open
from omnitriton.topology import IMAGE_CHAIN, Chain


class ImageFront(Front):
    name, chains = "image", (IMAGE_CHAIN,)

    def route(self, inputs: parsing.Inputs) -> tuple[Chain, Open]:
        return IMAGE_CHAIN, parsing.drawing(inputs, "image")


class VideoFront(Front):
    name, chains = "video", (IMAGE_CHAIN,)

    def route(self, inputs: parsing.Inputs) -> tuple[Chain, Open]:
        return IMAGE_CHAIN, parsing.drawing(inputs, "video")
