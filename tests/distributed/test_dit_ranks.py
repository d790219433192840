"""A dit of several ranks, on CPUs through the real server, gives the picture of one."""

import json
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from omnitriton.client import OmnitritonError
from tests.support import servers
from tests.support.drawings import CASES, LocalStages, gap

GUIDANCE = {"cfg_parallel_size": 2}
SEQUENCE = {"ulysses_degree": 2}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "split"),
    [
        ("qwen_image", SEQUENCE),
        *((name, GUIDANCE) for name in ("qwen_image", "vace", "helios_pyramid", "hunyuan_video15")),
        *((name, GUIDANCE | SEQUENCE) for name in ("glm_image", "wan22")),
    ],
    ids=str,
)
def test_ranks_give_the_picture_of_one(tiny_drawing, tmp_path, name, split):
    folder = tiny_drawing(name)
    first = CASES[name][0]
    loras = f"ink={folder}/ink.safetensors"
    cases = [*CASES[name], first.given(guidance_scale=1), first.given(lora="ink")]
    alone = LocalStages(folder, loras=loras)
    if "ulysses_degree" in split:  # an odd number of tokens
        cases.append(first.given(width=96, height=96) if name == "glm_image" else first.given(width=48, height=48))
    with servers.built(tmp_path, folder, loras=loras, stages=json.dumps({"dit": split})) as server:
        with ThreadPoolExecutor() as pool:
            made = [each for each, _ in pool.map(lambda case: case.served(server.client), cases)]
        assert max(gap(ours, alone.draw(case)) for ours, case in zip(made, cases, strict=True)) <= 1
        if split == SEQUENCE:
            with pytest.raises(OmnitritonError, match="too small to divide among 2 ranks"):
                first.given(width=16, height=16).served(server.client)
        server.wait_until_idle()
        processes = psutil.Process(server.process.pid).children(recursive=True)
        others = [each for each in processes if "omnitriton.distributed.ranks" in each.cmdline()]
        assert len(others) + 1 == server.client.status()["stages"]["dit"]["ranks"] == 2 ** len(split)
        others[0].kill()
        with pytest.raises(OmnitritonError, match="dit"):
            first.served(server.client)
        assert not server.client.status()["healthy"]
