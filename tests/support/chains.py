"""Stages in the test's own process."""

import json

from omnitriton import families
from omnitriton.backends import parsing
from omnitriton.families.family import SPEECH_INPUTS
from omnitriton.settings import Settings
from omnitriton.topology import STAGES
from tools.local import LocalChain


def local_chain(model, stages=STAGES, **settings):
    family = families.load(Settings(str(model), device="cpu", **{"max_cache_tokens": 4096} | settings))
    return LocalChain({stage: family.worker(stage) for stage in stages})


def inputs(parameters, **tensors):
    tensors["sampling_parameters"] = json.dumps(parameters)
    return parsing.Inputs(
        {name: [value.encode() if isinstance(value, str) else value] for name, value in tensors.items()}
    )


def chat(text, image=b"", audio=b"", **parameters):
    return parsing.chat(inputs(parameters, text_input=text, image=image, audio=audio))


def speech(text, live=False, **options):
    tensors = {name: options.pop(name) for name in ("voice", *SPEECH_INPUTS) if name in options}
    return parsing.speech(inputs(options, text_input=text, **tensors), live)


def assert_idle(chain):
    for stage, host in chain.hosts.items():
        counters = chain.workers[stage].counters()
        assert not host.streams
        assert not any(counters.get(key) for key in ("running", "waiting", "cache_tokens_used")), (stage, counters)
