"""Asks three questions at once with the SDK, and saves each spoken reply: python sdk_async.py [HOST:PORT]"""

import asyncio
import sys

from omnitriton.client import AsyncClient


async def main(url: str = "localhost:8001") -> None:
    async with AsyncClient(url) as client:
        countries = ["France", "Japan", "Egypt"]
        streams = [client.chat(f"What is the capital of {country}?", max_tokens=16) for country in countries]
        for country, reply in zip(countries, await asyncio.gather(*(each.result() for each in streams)), strict=True):
            print(reply.text)
            reply.save(f"{country}.wav")


asyncio.run(main(*sys.argv[1:]))
