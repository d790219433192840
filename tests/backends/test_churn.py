"""Short streams of every sort, many at once, through the real server and its gateway."""

import asyncio
import json
import os
import random
import re
import time
from collections import Counter
from pathlib import Path

import httpx
import numpy as np
import pytest
from websockets.asyncio.client import connect

from omnitriton.backends.stage.stage_loop import TRIM_AFTER
from omnitriton.client import AsyncClient, OmnitritonError
from omnitriton.engine.scheduler import IDLE_AFTER
from tests.support import files
from tests.support.launches import launched
from tests.support.reference import greedy

KINDS = 12
PICTURE = files.picture(files.pixels(0, 32, 32))
SOUND = files.wav(files.chirp(0.5))
VIDEO = files.video([files.pixels(seed, 32, 32) for seed in range(4)])
MEDIA = [{"image": PICTURE}, {"audio": SOUND}, {"video": VIDEO}]
BRIEF = greedy(2, 2, modalities=["text"])
SOAK = int(os.environ.get("SOAK_REQUESTS", 200_000))
BAD = [{"audio": b"not a sound"}, {"voice": "nobody"}, {"temperature": -1}, {"image": PICTURE[:60]}]


def speech(frames):
    return {key: greedy(frames, frames)[key] for key in ("talker", "predictor")}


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
        self.seen = [server.client.chat("What is it?", **media, **BRIEF).result() for media in MEDIA]
        self.spoken_live = server.client.speak_live(["One ", "two"], **speech(2)).result().audio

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
        body = {"input": f"number {kind}", "response_format": "pcm", "sampling_parameters": speech(frames)}
        return self.http.stream("POST", f"{self.server.gateway}/v1/audio/speech", json=body)

    async def over_http(self, kind):
        async with self.post(kind := kind // 3 * 3, 2) as response:
            pieces = [await asyncio.sleep(self.draw.random() / 5, piece) async for piece in response.aiter_bytes()]
        return self.matches(kind, "", np.frombuffer(b"".join(pieces), np.int16))

    async def hung_up(self, kind):
        async with self.post(kind, 4000) as response:
            await asyncio.sleep(self.draw.random() / 5)
            return response.status_code == 200

    async def media(self, kind):
        """Decoders pass over what follows a file's end, and the caches take it for a new file."""
        [(field, file)] = MEDIA[kind % len(MEDIA)].items()
        reply = await self.client.chat("What is it?", **{field: file + self.draw.randbytes(8)}, **BRIEF).result()
        alone = self.seen[kind % len(MEDIA)]
        return (reply.text, reply.num_input_tokens) == (alone.text, alone.num_input_tokens)

    async def idle_text(self, kind):
        """It waits for long enough to lose its place. Then it goes on, or leaves."""

        async def pieces():
            yield "One "
            await asyncio.sleep(1.5 * IDLE_AFTER)
            yield "two"

        stream = self.client.speak_live(pieces(), **speech(2))
        if kind % 2:
            await asyncio.sleep(1.2 * IDLE_AFTER)
            stream.cancel()
            return True
        audio = (await stream.result()).audio
        return len(audio) == len(self.spoken_live) and np.allclose(audio, self.spoken_live, atol=1, rtol=0)

    async def idle_session(self, kind):
        async with connect(f"{self.server.gateway.replace('http', 'ws')}/v1/realtime", open_timeout=None) as socket:
            created = json.loads(await socket.recv())
            await asyncio.sleep(self.draw.random() * 2)
            socket.transport.abort()
        return created["type"] == "session.created"

    async def run(self, count, ways, at_once=64):
        """Returns how many requests of each way went as they should."""
        outcomes = Counter()
        numbers = iter(range(count))

        async def user():
            for number in numbers:
                way = ways[number % len(ways)]
                good = await asyncio.wait_for(getattr(self, way)(self.draw.randrange(KINDS)), 180)
                outcomes[way] += good

        async with (
            AsyncClient(self.server.url) as self.client,
            httpx.AsyncClient(timeout=None, limits=httpx.Limits()) as self.http,
        ):
            await asyncio.gather(*(user() for _ in range(at_once)))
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
@pytest.mark.timeout(6 * 3600)
def test_mixed_requests_leave_memory_flat(tiny, tmp_path):
    ways = ["whole", "cancelled", "media", "bad"] * 3 + ["whole"] * 3
    ways += ["slow", "over_http", "hung_up", "idle_text", "idle_session"]
    tenth = SOAK // 10
    limits = {"MAX_MODEL_LEN": "4096", "MAX_CACHE_TOKENS": "16384", "ENCODER_CACHE_BYTES": str(1 << 20)}
    sizes = []
    environment = {f"OMNITRITON_{key}": value for key, value in limits.items()}
    with launched(tmp_path, tiny, OMP_NUM_THREADS="1", **environment) as server:
        churn = Churn(server)
        processes = {"serve": server.process, **server.models()}
        processes["triton"] = processes["chat"].parent()
        for _ in range(10):
            assert asyncio.run(churn.run(tenth, ways, 192)) == Counter(ways * (tenth // len(ways)))
            server.wait_until_idle()
            time.sleep(TRIM_AFTER + 1)
            sizes.append({name: own_megabytes(process) for name, process in processes.items()})
            grown = {name: size - sizes[0][name] for name, size in sizes[-1].items() if size != sizes[0][name]}
            print(f"{tenth * len(sizes)} requests: {sum(sizes[-1].values())} MB; since the first tenth {grown}")
        assert "Restarting" not in server.log.read_text()
    assert sum(sizes[-1].values()) < 1.05 * sum(sizes[0].values())
    server.assert_nothing_is_left()
