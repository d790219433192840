"""What a JSON schema costs: the same forced lengths with and without one, on Qwen3-8B and on Qwen3-Omni's thinker."""

from dataclasses import replace
from pathlib import Path

from omnitriton.bench.workload import Workload
from tools.bench.media import cascade_server, omni_server
from tools.bench.serving import measure

FREE = [Workload("text", streams, requests=4, words=92, tokens=256) for streams in (1, 64)]
MOST_COST = 0.1  # at 64 streams


def cost(folder: Path) -> None:
    costs = []
    for name, server in (("Qwen3-8B", cascade_server), ("Qwen3-Omni", omni_server)):
        with server(folder / name) as target:
            for workload in FREE:
                print(f"{name}, free and then with a schema:", flush=True)
                free, structured = measure(target, [workload, replace(workload, structured=True)])
                lost = 1 - structured["tokens_per_second"] / free["tokens_per_second"]
                print(f"The schema costs {lost:.1%} of the tokens a second.", flush=True)
            costs.append(lost)
    if max(costs) > MOST_COST:
        raise SystemExit(f"a schema costs more than {MOST_COST:.0%} at {FREE[-1].streams} streams")
