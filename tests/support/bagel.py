"""The requests for which BAGEL's makers' code was recorded: texts and pictures in order, and a picture's options."""

from tests.support.drawings import ramps

# Thin ones have few tokens. The first is scaled up and the second down.
WIDE = ramps(300, 20, 1)
TALL = ramps(70, 1500, 2)
REPLY_TOKENS = 12
SMALL = {"width": 64, "height": 48, "num_inference_steps": 6}  # the last step has no guidance, unless it edits

CHATS = {
    "text": ["tell a tale"],
    "picture": [WIDE, "what can you see"],
    "conversation": ["you are wry", WIDE, "what can you see", " a fox", "and now", TALL, "which one"],
}
PICTURES = {
    "plain": (["a red fox"], SMALL | {"seed": 1}),
    "unguided": (["a red fox"], SMALL | {"seed": 2, "guidance_scale": 1, "flow_shift": 1.5}),
    "thought": (["one old owl"], SMALL | {"seed": 3, "bot_task": "think"}),
    "edited": ([WIDE, "add a cat"], SMALL | {"seed": 4}),
    "combined": ([WIDE, TALL, "mix the two"], SMALL | {"seed": 5, "bot_task": "think", "max_tokens": 4}),
    "followed": (["a red fox", " the fox", WIDE, "now a cat"], SMALL | {"seed": 6, "image_guidance_scale": 1.5}),
}
