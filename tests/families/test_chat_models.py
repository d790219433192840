"""The chat architectures against transformers. tests/loading has each one's plain case."""

import io
import json
import multiprocessing
from concurrent.futures import ProcessPoolExecutor

import pytest
import torch
import transformers
from PIL import Image, ImageDraw

from omnitriton.backends.fronts import parsing
from omnitriton.client import SAMPLE_RATE
from omnitriton.protocol.errors import SetupError
from omnitriton.protocol.messages import Prompt
from tests.support import files, servers
from tests.support.chains import assert_idle, chat, inputs, local_chain
from tests.support.chat_models import write_chat_model, write_smolvlm
from tests.support.gateway_fixtures import data_url, plain_words

SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
QUESTION = "What is in this picture, and what color is it?"
WINDOWED_QWEN = {"use_sliding_window": True, "sliding_window": 18, "max_window_layers": 1}


def assert_greedy(folder, lengths, **settings):
    """The prompts share their steps, in chunks, and the longer ones start with the shorter ones' pages."""
    prompts = [list(range(300, 300 + length)) for length in lengths]
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    chain = local_chain(folder, ["thinker"], max_num_batched_tokens=24, **settings)
    parameters = chat("hi", max_tokens=20, repetition_penalty=1.3).parameters
    traces = [chain.start(Prompt(prompt, "", parameters, voice="ljspeech"), "thinker")[1] for prompt in prompts]
    chain.settle()
    for prompt, trace in zip(prompts, traces, strict=True):
        expected = model.generate(torch.tensor([prompt]), max_new_tokens=20, do_sample=False, repetition_penalty=1.3)
        assert trace.tokens == expected[0, len(prompt) :].tolist()


@pytest.mark.parametrize(
    ("kind", "changes"), [("mistral", {}), ("gemma3_text", {}), ("phi3", {}), ("qwen3", WINDOWED_QWEN)]
)
def test_replies_that_cross_the_window_and_prompts_past_it(tmp_path, kind, changes):
    assert_greedy(write_chat_model(tmp_path, kind, **changes), [3, 17, 43])


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["gemma3", "phi3"])
def test_two_ranks_give_the_same_tokens(tmp_path, kind):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:  # a process joins only one group
        pool.submit(assert_greedy, write_chat_model(tmp_path, kind), [3, 43], tensor_parallel_size=2).result()


def test_longrope_keeps_to_its_original_context_unless_more_is_asked_for(tmp_path):
    folder = write_chat_model(tmp_path, "phi3")
    assert local_chain(folder, ["thinker"]).workers["thinker"].engine.context == 64
    assert_greedy(folder, [70], max_model_len=128)


def test_an_option_that_the_engine_lacks_is_named(tmp_path):
    with pytest.raises(SetupError, match="final_logit_softcapping"):
        local_chain(write_chat_model(tmp_path, "gemma3_text", final_logit_softcapping=30.0), ["thinker"])


def reference(name, pictures, question, tokens, **options):
    """transformers' prompt and its reply."""
    processor = transformers.Idefics3Processor.from_pretrained(name)  # SmolVLM2's adds only video
    model = transformers.AutoModelForImageTextToText.from_pretrained(name, dtype=torch.float32)
    content = [*({"type": "image"} for _ in pictures), {"type": "text", "text": question}]
    text = processor.apply_chat_template([{"role": "user", "content": content}], add_generation_prompt=True)
    given = processor(
        text=text, images=[Image.open(io.BytesIO(each)) for each in pictures], return_tensors="pt", **options
    )
    prompt = given["input_ids"][0].tolist()
    reply = model.generate(**given, max_new_tokens=tokens, do_sample=False)[0, len(prompt) :].tolist()
    return prompt, reply, processor.decode(reply, skip_special_tokens=True)


def test_a_tiny_smolvlm_gives_transformers_tokens_at_each_detail(tmp_path):
    folder = write_smolvlm(tmp_path)
    chain = local_chain(folder, ["encoder", "thinker"], transcriber="openai/whisper-tiny", image_pixel_budget=6000)
    wide = files.picture(files.pixels(0, 40, 96))
    tall = files.picture(files.pixels(1, 64, 40))
    replies = set()
    for pictures, detail, options in [
        ([wide, tall], "high", {}),
        ([wide], "low", {"do_image_splitting": False}),
        ([tall], "low", {"do_image_splitting": False}),
        ([wide], "auto", {"size": {"longest_edge": 110}}),
    ]:
        content = [{"type": "image_url", "image_url": data_url(each)} for each in pictures]
        messages = [{"role": "user", "content": [*content, {"type": "text", "text": "What?"}]}]
        [trace] = chain.run(parsing.chat(inputs({"max_tokens": 8, "detail": detail}, messages=json.dumps(messages))))
        prompt, reply, _ = reference(folder, pictures, "What?", 8, **options)
        assert (trace.bodies(Prompt, "thinker")[0].tokens, trace.tokens) == (prompt, reply)
        replies.add(tuple(reply))
    assert len(replies) == 4
    assert chain.run(chat("And <image> is text.", max_tokens=2))[0].tokens
    assert chain.run(chat("So thin?", files.picture(files.pixels(0)[:1].repeat(99, 1)), max_tokens=2))[0].tokens
    with pytest.raises(RuntimeError, match="image: the file is damaged"):
        chain.run(chat("What?", wide[:100]))
    assert_idle(chain)


def red_circle():
    drawing = Image.new("RGB", (640, 300), "white")
    ImageDraw.Draw(drawing).ellipse((210, 40, 430, 260), "red")
    return files.picture(drawing)


@pytest.mark.slow
def test_smolvlm2_gives_transformers_answer_about_a_picture():
    name = "HuggingFaceTB/SmolVLM2-256M-Video-Instruct"
    chain = local_chain(name, ["encoder", "thinker"], transcriber="openai/whisper-tiny")
    [trace] = chain.run(chat(QUESTION, red_circle(), max_tokens=16, detail="low"))
    assert trace.text == reference(name, [red_circle()], QUESTION, 16, do_image_splitting=False)[2]


@pytest.mark.slow
def test_smolvlm_speaks_transformers_answer_about_a_picture(tmp_path):
    picture = red_circle()
    _, _, expected = reference(SMOLVLM, [picture], QUESTION, 24, size={"longest_edge": 1024})
    with servers.built(tmp_path, SMOLVLM, image_pixel_budget=600_000) as server:
        asked = files.wav(server.client.speak(QUESTION, seed=1).result().audio, SAMPLE_RATE)
        reply = server.client.chat(QUESTION, image=picture, max_tokens=24, seed=1).result()
        aloud = server.client.chat(audio=asked, image=picture, max_tokens=24, seed=1).result()
        heard = server.client.transcribe(files.wav(reply.audio, SAMPLE_RATE)).result().text
        server.wait_until_idle()
    assert reply.text == expected
    assert {"red", "circle"} <= set(plain_words(heard)), heard
    assert "red" in plain_words(aloud.text)
