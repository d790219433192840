"""Thousands of short streams, a fifth of them cancelled, through the real server."""

import asyncio
import random
from collections import Counter

import numpy as np

from omnitriton.client import AsyncClient
from support.reference import greedy

STREAMS, AT_ONCE, KINDS = 5000, 64, 12


def start(client, kind, endless=False):
    limits = greedy(4000, 4000) if endless else greedy(2, 2)
    if kind % 3 == 0:
        return client.speak(f"number {kind}", talker=limits["talker"], predictor=limits["predictor"])
    return client.chat(f"number {kind}", modalities=["text"] if kind % 3 == 1 else None, **limits)


async def churn(url, expected):
    outcomes, numbers, draw = Counter(), iter(range(STREAMS)), random.Random(0)

    async def user(client):
        for number in numbers:
            kind = draw.randrange(KINDS)
            if number % 5:
                reply, alone = await start(client, kind).result(), expected[kind]
                whole = reply.text == alone.text and np.allclose(reply.audio, alone.audio, atol=1, rtol=0)
                outcomes["whole" if whole else "wrong"] += 1
                continue
            stream = start(client, kind, endless=number % 2)  # the short ones may be ending as they are cancelled
            await (asyncio.sleep(draw.random() / 5) if number % 3 else anext(aiter(stream)))
            stream.cancel()
            outcomes["cancelled"] += 1

    async with AsyncClient(url, timeout=120) as client:
        await asyncio.gather(*(user(client) for _ in range(AT_ONCE)))
    return outcomes


def test_churn_leaves_no_hang_no_wrong_result_and_no_state(omni):
    expected = [start(omni.client, kind).result() for kind in range(KINDS)]
    assert asyncio.run(churn(omni.url, expected)) == {"whole": 4000, "cancelled": 1000}
    omni.wait_until_idle()
