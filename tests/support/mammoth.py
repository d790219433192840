"""The requests for which MammothModa2's makers' code was recorded."""

REPLY_TOKENS = 10
PHOTO = 200, 150, 1  # for `ramps`
SMALL = {"width": 96, "height": 64, "num_inference_steps": 4, "temperature": 0}
CHATS = {"text": ("tell a tale", False), "picture": ("what can you see", True)}
PICTURES = {
    "plain": ("a red fox", SMALL | {"seed": 1}),
    "unguided": ("a red fox", SMALL | {"seed": 2, "guidance_scale": 1, "ar_guidance_scale": 1}),
    "tall": (
        "an old café, 咖啡馆",
        SMALL | {"seed": 3, "width": 32, "height": 352, "negative_prompt": "fog", "ar_guidance_scale": 2.5},
    ),
    "varied": ("one old owl", SMALL | {"seed": 4, "width": 160, "repetition_penalty": 1.5, "guidance_scale": 3}),
}
