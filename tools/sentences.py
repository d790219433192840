"""Varied English sentences that have one spelling, for a voice to read and a transcriber to be scored on."""

import random

WHO = [
    *("The new manager", "My older brother", "A young engineer", "Our oldest customer", "The night nurse"),
    *("Her business partner", "A famous painter", "The ship's cook", "His history teacher", "A local farmer"),
]
DID = [
    *("asked a question about", "finally paid for", "took a photograph of", "complained about", "wanted to visit"),
    *("drew a map of", "had never heard of", "spent the morning near", "told a long story about", "drove past"),
]
WHAT = [
    *("the public library", "an empty warehouse", "the railway bridge", "a crowded market", "the city hospital"),
    *("an expensive hotel", "the football stadium", "a chocolate factory", "the old lighthouse", "a mountain village"),
]
WHEN = [
    *("before the meeting started", "although it was raining", "while everyone else was at lunch"),
    *("because the road was closed", "after the summer holidays", "and nobody seemed surprised"),
    *("when the weather improved", "as soon as the letter arrived", "but forgot to mention it", "just as we expected"),
]


def sentence(draw: random.Random) -> str:
    return f"{draw.choice(WHO)} {draw.choice(DID)} {draw.choice(WHAT)}, {draw.choice(WHEN)}."
