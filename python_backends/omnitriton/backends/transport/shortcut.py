"""A stream's first messages go straight to the thread that needs them, since an envelope wakes several on its way."""

from omnitriton.backends.transport.mailbox import LARGEST_DATAGRAM, Mailbox
from omnitriton.protocol.messages import Abort, Body, Datagram, Done, Failed, Message, Open

FIRST_MESSAGES = 3  # to each receiver: an opening, a clip's frames, and the first frame
LARGEST_PAYLOAD = LARGEST_DATAGRAM - 4096


class Shortcut:
    """One stream's way from one process to the `receivers` that lie ahead of it. One thread at a time may call it.

    Once a message for a receiver has had to go by envelope, all later ones do, which keeps their order. A stream's end
    always does, so that a front keeps collecting until the outboxes hold nothing of it.
    """

    def __init__(self, mailbox: Mailbox, owner: str, addresses: dict[str, str], receivers: tuple[str, ...]) -> None:
        self._mailbox = mailbox
        self._owner = owner
        self._addresses = addresses
        self._left = {receiver: FIRST_MESSAGES for receiver in receivers if receiver in addresses}

    def send(self, body: Body, messages: list[Message]) -> bool:
        """`messages` are the body, packed. False if they have to go by envelope."""
        receiver = messages[0].to
        left = self._left.pop(receiver, 0)
        if not left or isinstance(body, Done | Failed | Abort):
            return False
        fits = len(messages[0].payload) <= LARGEST_PAYLOAD
        addresses = self._addresses if isinstance(body, Open) else {}
        datagram = Datagram(self._owner, messages if fits else [], addresses)
        if not (self._mailbox.send(datagram, self._addresses[receiver]) and fits):
            return False
        self._left[receiver] = left - 1
        return True
