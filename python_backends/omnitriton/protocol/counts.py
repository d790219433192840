"""How many of each thing a request may hold, at the gateway and at the fronts. No ordinary request nears these."""

import numpy as np

MOST_MESSAGES = 20_000
MOST_ENTRIES = 1024  # of any other list or object: parts, tools, calls, keywords, form fields, fetched files
MOST_VALUES = 500_000  # in one JSON text, however they are nested
TOO_MANY_VALUES = f"it has over {MOST_VALUES} values, which is the limit"

SEPARATORS = b",[{"  # one of these comes before every value but the outermost
OTHER_BYTES = bytes(set(range(256)) - set(SEPARATORS + b'"'))
SLICE = 2**20  # bytes


def has_too_many_values(json: str | bytes) -> bool:
    """Without parsing it, since a value of three bytes can become an object of a hundred."""
    if len(json) <= MOST_VALUES:
        return False
    data = json.encode() if isinstance(json, str) else json
    if b"\\" in data:
        data = data.replace(b"\\\\", b"").replace(b'\\"', b"")
    values = 0
    in_string = False
    for start in range(0, len(data), SLICE):
        piece = data[start : start + SLICE]
        if in_string and b'"' not in piece:  # the middle of a file
            continue
        quotes = np.frombuffer(piece.translate(None, OTHER_BYTES), np.uint8) == ord('"')
        quoted = np.logical_xor.accumulate(quotes) ^ in_string
        values += np.count_nonzero(~(quoted | quotes))
        if values > MOST_VALUES:
            return True
        in_string ^= bool(np.count_nonzero(quotes) % 2)
    return False
