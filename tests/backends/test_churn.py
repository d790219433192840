"""Short streams of every sort, many at once, through the real server and its gateway."""

import asyncio
import random
import re
import time
from collections import Counter
from pathlib import Path

import httpx
import numpy as np
import pytest

from omnitriton.backends.stage.stage_loop import TRIM_AFTER
from omnitriton.client import AsyncClient, OmnitritonError
from tests.support import files
from tests.support.launches import launched
from tests.support.reference import greedy

AT_ONCE = 64
KINDS = 12
PICTURE = files.picture(files.pixels(0, 32, 32))
BAD = [{"audio": b"not a sound"}, {"voice": "nobody"}, {"temperature": -1}, {"image": PICTURE[:60]}]


def start(client, kind, endless=False):
    limits = greedy(4000, 4000) if endless else greedy(2, 2)
    if kind % 3 == 0:
        return client.speak(f"number {kind}", talker=limits["talker"], predictor=limits["predictor"])
    modalities = ["text"] if kind % 3 == 1 else None
    image = PICTURE if kind == 2 else None
    return client.chat(f"number {kind}", image=image, modalities=modalities, **limits)


class Churn:
    """Each way to make a request returns whether all went as it should."""

    def __init__(self, server):
        self.server = server
        self.draw = random.Random(0)
        self.expected = [start(server.client, kind).result() for kind in range(KINDS)]

    def matches(self, kind, text, audio):
        alone = self.expected[kind]
        return text == alone.text and len(audio) == len(alone.audio) and np.allclose(audio, alone.audio, atol=1, rtol=0)

    async def whole(self, kind):
        reply = await start(self.client, kind).result()
        return self.matches(kind, reply.text, reply.audio)

    async def slow(self, kind):
        chunks = [await asyncio.sleep(0.2, chunk) async for chunk in start(self.client, kind)]
        return self.matches(
            kind, "".join(each.text for each in chunks), np.concatenate([each.audio for each in chunks])
        )

    async def cancelled(self, kind):
        stream = start(self.client, kind, endless=self.draw.random() < 0.5)  # a short one may be ending just then
        await (asyncio.sleep(self.draw.random() / 5) if self.draw.random() < 0.7 else anext(aiter(stream)))
        stream.cancel()
        return True

    async def bad(self, kind):
        [field] = given = BAD[kind % len(BAD)]
        with pytest.raises(OmnitritonError, match=field):
            await self.client.chat("hi", **given).result()
        return True

    def post(self, kind, frames):
        limits = {key: greedy(frames, frames)[key] for key in ("talker", "predictor")}
        body = {"input": f"number {kind}", "response_format": "pcm", "sampling_parameters": limits}
        return self.http.stream("POST", f"{self.server.gateway}/v1/audio/speech", json=body)

    async def over_http(self, kind):
        async with self.post(kind := kind // 3 * 3, 2) as response:
            pieces = [await asyncio.sleep(self.draw.random() / 5, piece) async for piece in response.aiter_bytes()]
        return self.matches(kind, "", np.frombuffer(b"".join(pieces), np.int16))

    async def hung_up(self, kind):
        async with self.post(kind, 4000) as response:
            await asyncio.sleep(self.draw.random() / 5)
            return response.status_code == 200

    async def run(self, count, ways):
        """Returns how many requests of each way went as they should."""
        outcomes = Counter()
        numbers = iter(range(count))

        async def user():
            for number in numbers:
                way = ways[number % len(ways)]
                good = await asyncio.wait_for(getattr(self, way)(self.draw.randrange(KINDS)), 180)
                outcomes[way] += good

        async with AsyncClient(self.server.url) as self.client, httpx.AsyncClient(timeout=None) as self.http:
            await asyncio.gather(*(user() for _ in range(AT_ONCE)))
        return outcomes


def test_churn_leaves_no_hang_no_wrong_result_and_no_state(omni):
    outcomes = asyncio.run(Churn(omni).run(1000, ["whole", "cancelled", "whole", "slow", "bad"]))
    assert outcomes == {"whole": 400, "cancelled": 200, "slow": 200, "bad": 200}
    omni.wait_until_idle()


def own_megabytes(process):
    """Without mapped files, which come and go with the machine's other work."""
    status = Path(f"/proc/{process.pid}/status").read_text()
    return sum(map(int, re.findall(r"Rss(?:Anon|Shmem):\s+(\d+)", status))) >> 10


@pytest.mark.soak
@pytest.mark.timeout(7200)
def test_twenty_thousand_mixed_requests_leave_memory_flat(tiny, tmp_path):
    ways = [*["whole"] * 4, "cancelled", "cancelled", "slow", "bad", "over_http", "hung_up"]
    sizes = []
    with launched(tmp_path, tiny, OMNITRITON_MAX_MODEL_LEN="4096", OMNITRITON_MAX_CACHE_TOKENS="16384") as server:
        churn = Churn(server)
        processes = {"serve": server.process, **server.models()}
        processes["triton"] = processes["chat"].parent()
        for _ in range(10):
            assert asyncio.run(churn.run(2000, ways)) == Counter(ways * 200)
            server.wait_until_idle()
            time.sleep(TRIM_AFTER + 1)
            sizes.append({name: own_megabytes(process) for name, process in processes.items()})
            grown = {name: size - sizes[0][name] for name, size in sizes[-1].items() if size != sizes[0][name]}
            print(f"{2000 * len(sizes)} requests: {sum(sizes[-1].values())} MB; since the first tenth {grown}")
        assert "Restarting" not in server.log.read_text()
    assert sum(sizes[-1].values()) < 1.05 * sum(sizes[0].values())
    server.assert_nothing_is_left()
