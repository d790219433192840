"""Runs the gateway on a listening socket, in a thread of its own."""

import math
import socket
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

import uvicorn
from fastapi import FastAPI


@contextmanager
def run_gateway(app: FastAPI, listener: socket.socket, grace: float = 5, stall_seconds: float = 60) -> Iterator[None]:
    """Leaving the block fails `/health`, refuses new work, and gives open streams `grace` seconds to end."""
    # Connections inherit these. Without the first, which asyncio sets only on its own sockets, audio waits for an ACK.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    # The kernel drops a client that takes nothing for this long, which the routes see as a hang-up.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, int(stall_seconds * 1000))
    config = uvicorn.Config(
        app,
        log_level="warning",
        access_log=False,
        proxy_headers=False,
        server_header=False,
        timeout_keep_alive=75,  # longer than clients and load balancers keep an idle connection
        ws_max_size=app.state.max_body_bytes,
        # A pong waits behind all the audio that is still unread. The kernel notices a ping that nobody acknowledges.
        ws_ping_timeout=None,
        ws_per_message_deflate=False,  # audio hardly shrinks, and deflating it holds up every stream
    )
    server = uvicorn.Server(config)
    thread = threading.Thread(target=server.run, args=([listener],), name="gateway")
    thread.start()
    try:
        yield
    finally:
        app.state.warm = False
        deadline = time.monotonic() + grace
        while app.state.triton.streams and time.monotonic() < deadline:  # uvicorn would close a WebSocket at once
            time.sleep(0.05)
        config.timeout_graceful_shutdown = max(math.ceil(deadline - time.monotonic()), 0)
        server.should_exit = True
        thread.join()
