"""What a JSON schema costs: the same forced lengths with and without one, on Qwen3-8B and on Qwen3-Omni's thinker."""

import random
from dataclasses import dataclass, replace
from pathlib import Path

import msgspec

from omnitriton.bench.request import Request
from omnitriton.bench.target import Target
from omnitriton.bench.workload import Workload
from omnitriton.protocol.lazy import lazy
from omnitriton.protocol.parameters import Parameters
from omnitriton.text.chat_template import format_prompt
from tools.bench.serving import measure

media = lazy("tools.bench.media")  # every client process imports this module, for `Told`

FREE = [Workload("text", streams, requests=4, words=92, tokens=256) for streams in (1, 64)]
MOST_COST = 0.1  # at 64 streams


@dataclass(frozen=True)
class Told(Workload):
    """Its prompt has the schema, as a constrained request's has, but its reply is free."""

    def request(self, rng: random.Random) -> Request:
        constrained = msgspec.convert(replace(self, structured=True).parameters(rng), Parameters)
        return replace(super().request(rng), history=[{"role": "system", "content": format_prompt(constrained)}])


def cost(folder: Path) -> None:
    costs = []
    for name, server in (("Qwen3-8B", media.cascade_server), ("Qwen3-Omni", media.omni_server)):
        print(name, flush=True)
        with server(folder / name) as target:
            costs.append([compare(target, workload) for workload in FREE][-1])
    if max(costs) > MOST_COST:
        raise SystemExit(f"the constraint costs more than {MOST_COST:.0%} at {FREE[-1].streams} streams")


def compare(target: Target, workload: Workload) -> float:
    """The share of the tokens a second that the constraint costs, with equal prompts."""
    print("Free, with the schema in the prompt alone, and constrained:", flush=True)
    rows = measure(target, [workload, Told(**vars(workload)), replace(workload, structured=True)])
    free, told, constrained = (row["tokens_per_second"] for row in rows)
    lost = 1 - constrained / told
    print(f"Tokens in: {', '.join(format(row['input_tokens'], '.0f') for row in rows)}")
    print(f"The constraint costs {lost:.1%}, and with the longer prompt {1 - constrained / free:.1%}.", flush=True)
    return lost
