"""Spoken conversations through the real server, whose LLM is a second server or another model in the same Triton."""

import json
import shutil
from concurrent.futures import ThreadPoolExecutor

import httpx
import numpy as np
import pytest
import torch
import transformers

from omnitriton.client import SAMPLE_RATE, OmnitritonError
from omnitriton.launch import repository
from omnitriton.launch.server import COMPLETE, free_port
from omnitriton.loading.tokenizer import stand_in_tokenizer
from tests.support import files, servers
from tests.support.gateway_fixtures import CALL, TOOL, Talk, gateway, plain_words
from tests.support.launches import launched, processes
from tests.support.remote_llms import VLLM

pytestmark = pytest.mark.slow

KEY = "sk-not-for-anyone"
SMALL = {"OMNITRITON_TRANSCRIBER": "openai/whisper-tiny"}
TURNS = {"<|im_start|>": 598, "<|im_end|>": 599}


def write_forecaster(folder):
    """A chat model that calls the tool if the last turn mentions the weather, and otherwise says that it is sunny."""
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 1, "num_hidden_layers": 1}
    config = transformers.LlamaConfig(vocab_size=600, eos_token_id=599, max_position_embeddings=32_768, **sizes)
    model = transformers.LlamaForCausalLM(config)
    with torch.no_grad():  # the layers add nothing, so each token decides the next
        for name, weight in model.named_parameters():
            weight.fill_("norm" in name)
        for channel, (token, following) in enumerate({594: 596, 595: 597, 596: 599, 597: 599}.items()):
            model.model.embed_tokens.weight[token, channel] = 1
            model.lm_head.weight[following, channel] = 9
        model.lm_head.weight[597, :4] += 1  # what it says when it may not stop
    model.save_pretrained(folder)
    said = [f"<tool_call>{json.dumps(CALL)}</tool_call>", "It is sunny today. "]
    fixed = {text.replace(" ", "Ġ"): token for token, text in enumerate(said, 596)}
    tokenizer = stand_in_tokenizer(600, fixed | TURNS | {"<tool_call>": 593, "<|call|>": 594, "<|say|>": 595})
    tokenizer.chat_template += (
        "{{ '<|call|>' if 'weather' in messages[-1].content and 'sunny' not in messages[-1].content else '<|say|>' }}"
    )
    tokenizer.save_pretrained(folder)
    return folder


def speech(server, text):
    silence = np.zeros(SAMPLE_RATE, np.int16)
    return np.concatenate([silence, server.client.speak(text, seed=1).result().audio, silence]).tobytes()


def assert_a_spoken_call_is_answered_aloud(server, api):
    with Talk.open(api, tools=[{"type": "function", **TOOL}]) as talk:
        talk.say(speech(server, "What is the weather like?"), 4800)
        call = talk.until("response.done").response.output[-1]
        assert (call.name, json.loads(call.arguments)) == (CALL["name"], CALL["arguments"])
        talk.events.clear()
        result = {"type": "function_call_output", "call_id": call.call_id, "output": "sunny"}
        talk.send("conversation.item.create", item=result)
        assert talk.ask().status == "completed"
    heard = server.client.transcribe(files.wav(talk.audio(), SAMPLE_RATE)).result().text
    assert plain_words(heard) == ["it", "is", "sunny", "today"]


def assert_speaking_stops_the_llm(server, api, running):
    """`running` gives the number of replies that the LLM is writing."""
    interruption = speech(server, "Please stop talking.")
    endless = {"max_tokens": 30_000, "ignore_eos": True}
    listening = {"input": {"turn_detection": {"create_response": False}}}
    with Talk.open(api, sampling_parameters=endless, audio=listening) as talk:
        talk.write("Go on forever.")
        talk.send("response.create")
        talk.until("response.output_audio.delta")
        servers.wait_for(lambda: running() == 1)
        talk.say(interruption)
        assert talk.until("response.done").response.status_details.reason == "turn_detected"
        servers.wait_for(lambda: not running(), seconds=10)
    server.wait_until_idle()


def assert_only_chats_fail(server, stream, message):
    with pytest.raises(OmnitritonError, match=message):
        list(stream)
    with pytest.raises(OmnitritonError, match="the LLM"):
        server.client.chat("Hi").result()
    assert server.client.status()["healthy"]
    assert len(server.client.speak("Still here.").result().audio)
    server.wait_until_idle()


def endless_stream(server):
    stream = iter(server.client.chat("Go on forever.", modalities=["text"], max_tokens=30_000, ignore_eos=True))
    next(stream)
    return stream


def test_through_a_second_server(tmp_path):
    ours = tmp_path / "ours"
    ours.mkdir()
    with launched(tmp_path, write_forecaster(tmp_path / "chat"), OMNITRITON_API_KEY=KEY, **SMALL) as remote:
        flags = "--llm-url", f"{remote.gateway}/v1", "--llm-model", "gpt-4o"
        with launched(ours, *flags, OMNITRITON_LLM_API_KEY=KEY, OMNITRITON_LOG_REQUESTS="1") as server:
            with gateway(server) as api:
                assert_a_spoken_call_is_answered_aloud(server, api)
                assert_speaking_stops_the_llm(
                    server, api, lambda: remote.client.status()["stages"]["thinker"]["streams"]
                )
            stream = endless_stream(server)
            remote.process.kill()
            assert_only_chats_fail(server, stream, "the connection to the LLM broke")
            assert server.health() == 200
            config = httpx.get(f"http://{server.http}/v2/models/thinker/config").text
            assert remote.gateway in config
            assert KEY not in config + json.dumps(server.client.status()) + server.log.read_text()
            assert "Restarting" not in server.log.read_text()


def test_through_a_model_in_the_same_triton(tmp_path, monkeypatch):
    port = free_port()
    monkeypatch.setattr(servers, "free_port", lambda: port)
    stand_in_tokenizer(600, TURNS).save_pretrained(tmp_path / "tokenizer")
    llm = {"llm_url": f"grpc://127.0.0.1:{port + 1}", "llm_model": "vllm_model", "llm_timeout": 15}
    models = tmp_path / "models"
    repository.build(models, repository.resolve(llm_tokenizer=str(tmp_path / "tokenizer"), **llm))
    (folder := models / "vllm_model/1").mkdir(parents=True)
    shutil.copy(servers.ROOT / "tests/support/vllm_model.py", folder / "model.py")
    (folder.parent / "config.pbtxt").write_text(VLLM)

    def running():
        return int((folder / "running").read_text() or -1)

    with servers.triton(models, flags=[COMPLETE]) as server:
        with gateway(server) as api:
            assert_a_spoken_call_is_answered_aloud(server, api)
            assert_speaking_stops_the_llm(server, api, running)

        def one_of_many(number):
            if number % 10 == 0:
                stream = server.client.chat("Go on forever.", modalities=["text"])
                next(iter(stream))
                stream.cancel()
            elif number % 10 == 1:
                with pytest.raises(OmnitritonError, match="vllm_model failed: out of memory"):
                    server.client.chat("Now fail please", modalities=["text"]).result()
            else:
                text = f"Say {number} back to me "
                assert server.client.chat(text, modalities=["text"]).result().text == text

        with ThreadPoolExecutor(48) as pool:
            list(pool.map(one_of_many, range(2000)))
        servers.wait_for(lambda: not running())
        stream = endless_stream(server)
        processes(server.process)["vllm_model"].kill()
        assert_only_chats_fail(server, stream, "the LLM")
