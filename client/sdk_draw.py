"""Draws a picture with the SDK, and shows its progress: python sdk_draw.py "A lighthouse at dusk" [HOST:PORT]"""

import sys

from omnitriton.client import Client

with Client(*sys.argv[2:]) as client:
    for chunk in client.draw(sys.argv[1], seed=1):
        if chunk.progress:
            print(f"\r{chunk.progress:.0%}", end="", flush=True)
        if chunk.images:
            chunk.save("picture.png")
print("\nSaved picture.png")
