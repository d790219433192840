"""Stages in the test's own process."""

import json

import torch

from omnitriton.backends.fronts import parsing
from omnitriton.families import registry
from omnitriton.families.base import SPEECH_INPUTS
from omnitriton.ops.device import Device
from omnitriton.ops.plain import PlainOps
from omnitriton.protocol.settings import Settings
from omnitriton.protocol.topology import STAGES
from tools.local_chain import LocalChain


def local_chain(model, stages=STAGES, **settings):
    chosen = Settings(str(model), device="cpu", **{"max_cache_tokens": 4096} | settings)
    return LocalChain({stage: registry.build_worker(stage, chosen) for stage in stages})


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


def spoken(*texts):
    """As the default cascade says each, with no server."""
    chain = local_chain(Settings().model, ("talker", "code2wav"))
    return [trace.audio for trace in chain.run(*(speech(text, seed=1) for text in texts))]


def assert_idle(chain):
    for stage, host in chain.loops.items():
        counters = chain.workers[stage].counters()
        assert not host.streams
        assert not any(counters.get(key) for key in ("running", "waiting", "cache_tokens_used")), (stage, counters)


def needs_on_a_gpu(family):
    device = Device(torch.device("cuda"), torch.bfloat16, PlainOps())
    return {stage: family.need(stage)(device) for stage in family.stages}
