"""A stage as a Triton model. A repository's model.py files import it from here."""

from omnitriton.protocol.lazy import lazy_exports

__getattr__ = lazy_exports({"Stage": "omnitriton.backends.stage.model"})
