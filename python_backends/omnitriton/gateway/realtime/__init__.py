"""`/v1/realtime`: OpenAI's protocol for spoken conversations, over a WebSocket."""

from fastapi import WebSocket

from omnitriton.gateway import framing
from omnitriton.gateway.realtime.session import Session

router = framing.router()


@router.websocket("/realtime")
async def realtime(socket: WebSocket, model: str | None = None) -> None:
    tritons = socket.app.state.tritons
    session = Session(socket, await tritons.serving("chat", model), await tritons.status())
    await socket.accept("realtime" if "realtime" in socket.scope["subprotocols"] else None)
    await session.run()
