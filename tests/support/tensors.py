"""How a list of tensors is recorded."""

import hashlib
import json


def digest(shapes):
    return hashlib.sha256(json.dumps(shapes, sort_keys=True).encode()).hexdigest()
