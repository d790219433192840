"""`omnitriton serve`: Triton and the gateway, until a signal comes or Triton stops."""

import signal
import sys
import threading
import time
from collections.abc import Callable

import uvicorn

from omnitriton import families
from omnitriton.errors import SetupError
from omnitriton.gateway.app import create_app
from omnitriton.launch.server import listen, run_model
from omnitriton.settings import Settings


def serve(settings: Settings, host: str, port: int, triton_port: int, say: Callable[[str], None]) -> None:
    started = time.monotonic()
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
    with listen(host, port) as socket:
        family = families.load(settings)
        family.download()
        say(f"Loading {settings.model} ({family.capabilities.family}{', random weights' * settings.dummy})")
        with run_model(settings, host, triton_port) as triton:
            app = create_app(triton.url)
            gateway = uvicorn.Server(uvicorn.Config(app, log_level="warning"))
            thread = threading.Thread(target=gateway.run, args=([socket],), name="gateway")
            thread.start()
            try:
                triton.wait_until_ready()
                app.state.warm = True
                say(f"Ready in {time.monotonic() - started:.0f} s")
                say(f"  Triton   HTTP {triton_port}, gRPC {triton_port + 1}, metrics {triton_port + 2}, on {host}")
                say(f"  Gateway  /health on port {port}")
                raise SetupError(f"tritonserver stopped with status {triton.process.wait()}")
            finally:
                gateway.should_exit = True
                thread.join()
