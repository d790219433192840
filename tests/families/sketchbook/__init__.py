"""A family from another package. One small Llama both chats and makes pictures, a token for each cell."""

from omnitriton.plugin import Capabilities, Family, stages_in


class Sketchbook(Family):
    stages = stages_in("sketchbook.stages", "encoder", "thinker", "ar")

    @classmethod
    def recognises(cls, checkpoint):
        return checkpoint.has("sketchbook.json")

    def __init__(self, settings, checkpoint):
        super().__init__(settings, checkpoint)
        self.cell = checkpoint.json("sketchbook.json")["cell"]  # pixels along a token's side
        self.capabilities = Capabilities(
            family="sketchbook",
            model=checkpoint.name,
            fronts=["chat", "image"],
            inputs=["text"],
            outputs=["text", "image"],
            voices=[],
        )
