"""Every stage's death, and a stuck or frozen one, under `omnitriton serve`. Restarts make these slow tests."""

import threading
from contextlib import suppress

import psutil
import pytest

from omnitriton.client import Client, OmnitritonError
from omnitriton.protocol.topology import IMAGE_CHAIN, STAGES
from tests.support.drawings import SMALL
from tests.support.launches import launched
from tests.support.reference import assert_same_audio, greedy
from tests.support.servers import wait_for

pytestmark = pytest.mark.slow
DEPLOY = "max_model_len: 4096\nstages: [{stage_id: talker, tensor_parallel_size: 2, step_timeout: 15}]"
ENDLESS = {"max_tokens": 4000, "ignore_eos": True, "talker": {"ignore_eos": True}}


@pytest.fixture(scope="module")
def serve(tiny, tmp_path_factory):
    (folder := tmp_path_factory.mktemp("faults")).joinpath("deploy.yaml").write_text(DEPLOY)
    with launched(folder, tiny, "--deploy-config", "deploy.yaml") as launch:
        yield launch
    assert launch.process.returncode == 0
    launch.assert_nothing_is_left()


def freeze(process, seconds):
    def wake():
        with suppress(psutil.NoSuchProcess):
            process.resume()

    process.suspend()
    threading.Timer(seconds, wake).start()


FAULTS = {
    **{stage: (lambda models, stage=stage: models[stage].kill(), stage) for stage in STAGES},
    "front": (lambda models: models["chat"].kill(), "."),
    "triton": (lambda models: models["chat"].parent().kill(), "."),
    "frozen stage": (lambda models: freeze(models["thinker"], 12), "thinker|code2wav|not available"),
    "frozen front": (lambda models: freeze(models["chat"], 12), "."),
    "stuck": (lambda models: models["talker"].children()[0].suspend(), r"talker is stuck.*15 s \(step_timeout\)"),
}


@pytest.mark.parametrize("name", FAULTS)
def test_a_fault_in_mid_stream_gives_errors_failed_health_a_restart_and_good_speech(serve, name):
    (fault, error) = FAULTS[name]
    restarts = serve.log.read_text().count("Restarting in")
    with Client(serve.url, timeout=300) as client:
        before = client.chat("hi", **greedy(6, 5)).result()
        chunks = iter(client.chat("go on", **ENDLESS))
        next(chunk for chunk in chunks if len(chunk.audio))
        fault(serve.models())
        print(f"\n{name}: health failed after {serve.wait_for_health(503):.1f} s")
        with pytest.raises(OmnitritonError, match=error):
            list(chunks)
    wait_for(lambda: serve.log.read_text().count("Restarting in") == restarts + 1)
    if name == "frozen front":  # only its state shows this: `status` passes no front
        assert "The process of chat was stopped" in serve.log.read_text()
    serve.wait_for_health(200)
    with Client(serve.url) as client:
        assert_same_audio(client.chat("hi", **greedy(6, 5)).result().audio, before.audio, steps=1)


def test_each_stage_that_draws_is_killed_in_turn(tiny_drawing, tmp_path):
    with launched(tmp_path, tiny_drawing("qwen_image")) as serve:
        before = serve.client.draw("a fox", **SMALL).result().images
        for restarts, stage in enumerate(IMAGE_CHAIN.stages, 1):
            chunks = iter(serve.client.draw("a fox", width=1024, height=1024, num_inference_steps=200))
            next(chunks)
            serve.models()[stage].kill()
            print(f"\n{stage}: health failed after {serve.wait_for_health(503):.1f} s")
            with pytest.raises(OmnitritonError, match=f"'{stage}"):
                list(chunks)
            wait_for(lambda: serve.log.read_text().count("Restarting in") == restarts)  # noqa: B023
            serve.wait_for_health(200)
            with Client(serve.url) as client:
                assert client.draw("a fox", **SMALL).result().images == before
    serve.assert_nothing_is_left()
