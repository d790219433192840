"""`omnitriton bench` at a rate, through the gateway, and with a plot."""

import json
import subprocess

import pytest
from PIL import Image
from typer.testing import CliRunner

from omnitriton.cli import app
from support.servers import OMNITRITON


def test_an_open_loop_gives_a_row_for_each_rate_and_a_plot(omni, tmp_path):
    flags = ["--task", "speech", "--rate", 5, "--rate", 20, "--requests", 3, "--frames", 2, "--json"]
    rows = json.loads(omni.command("bench", *flags, "--plot", tmp_path / "rates.png", check=True).stdout)
    assert [(row["rate"], row["requests"], row["failed"]) for row in rows] == [(5, 3, 0), (20, 3, 0)]
    assert len(Image.open(tmp_path / "rates.png").getcolors(1 << 20)) > 10


@pytest.mark.parametrize("task", ["speech", "chat"])
def test_the_gateway_carries_the_forced_lengths(omni_api, task):
    flags = ["--task", task, "--requests", "1", "--frames", "3", "--tokens", "4", "--json"]
    done = subprocess.run([OMNITRITON, "bench", "--url", omni_api.url, *flags], capture_output=True, check=True)
    [row] = json.loads(done.stdout)
    assert row["seconds"] / row["rtf"] == pytest.approx((3 * 1920 - 555) / 24_000)
    assert row["output_tokens"] == (4 if task == "chat" else 0)


@pytest.mark.parametrize(
    ("flags", "named"), [(["--streams", "2", "--rate", "2"], "not both"), (["--plot", "a.txt"], "--plot takes")]
)
def test_flags_that_cannot_work_are_refused_before_any_load(flags, named):
    result = CliRunner().invoke(app, ["bench", *flags])
    assert result.exit_code == 2
    assert named in result.output
