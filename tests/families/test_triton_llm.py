"""The thinker in this process, in front of a gRPC server with the vLLM or TensorRT-LLM backend's tensors."""

import base64
import json

import pytest
from tokenizers.processors import TemplateProcessing

from omnitriton.backends.fronts import parsing
from omnitriton.loading.tokenizer import stand_in_tokenizer
from omnitriton.protocol.messages import Done, ToolCalls
from tests.support import files
from tests.support.chains import chat, inputs
from tests.support.remote_llms import STREAMING, TENSORRT, failure, remote_chain, scripted_triton

PROMPT = b"<|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant\n"


@pytest.fixture
def triton():
    with scripted_triton() as running:
        yield running


@pytest.fixture
def chain(triton, tmp_path):
    """Its template writes the token that its tokenizer also puts first."""
    tokenizer = stand_in_tokenizer(600, {"<|begin|>": 597, "<|im_start|>": 598, "<|im_end|>": 599})
    tokenizer.backend_tokenizer.post_processor = TemplateProcessing("<|begin|> $A", None, [("<|begin|>", 597)])
    tokenizer.chat_template = "<|begin|>" + tokenizer.chat_template
    tokenizer.save_pretrained(tmp_path)
    with remote_chain(triton.url, llm_tokenizer=str(tmp_path)) as running:
        yield running


def texts(*pieces):
    return [{"text_output": piece} for piece in pieces]


def test_vllm_gets_a_templated_prompt_with_pictures_and_its_reply_is_counted(triton, chain):
    counts = {"num_input_tokens": 9, "num_output_tokens": 2}
    triton.script = [{"text_output": "Olá ", "finish_reason": "None"} | counts]
    triton.script += [{"text_output": "世界", "finish_reason": "length"} | counts]
    trace = chain.ask(chat("Hi", seed=3, top_k=5, response_format={"type": "json_object"}))
    assert (trace.text, trace.bodies(Done, "front")) == ("Olá 世界", [Done("length", True, (9, 4))])
    parameters = json.loads(triton.requests[0]["sampling_parameters"][0])
    assert json.loads(json.loads(parameters.pop("structured_outputs"))["json"]) == {"type": "object"}
    assert parameters == {"max_tokens": 1024, "temperature": 1, "top_k": 5, "seed": 3}
    chain.ask(chat("Hi"))
    assert (triton.requests[1]["text_input"], triton.requests[1]["stream"]) == ([PROMPT], [True])
    chain.ask(chat("Hi", picture := files.picture(files.pixels(0))))
    assert triton.requests[2]["image"] == [base64.b64encode(picture)]
    assert b"<|image_pad|>" in triton.requests[2]["text_input"][0]


def test_tensorrt_gets_a_batch_of_typed_tensors_and_may_repeat_its_text(triton, chain):
    triton.config = TENSORRT + 'parameters { key: "accumulate_tokens" value { string_value: "True" } }'
    triton.script = texts("Ol", "Ol\N{REPLACEMENT CHARACTER}", "Olá")
    trace = chain.ask(chat("Hi", seed=3, max_tokens=3, temperature=0.5))
    assert (trace.text, trace.bodies(Done, "front")[0].reason) == ("Olá", "length")
    sent = {"text_input": PROMPT, "max_tokens": 3, "random_seed": 3, "temperature": 0.5, "top_p": 1}
    sent |= {"stream": True, "exclude_input_in_output": True}
    assert triton.requests == [{name: [[value]] for name, value in sent.items()}]


def test_tool_calls_and_stop_texts_are_found_across_responses(triton, chain):
    triton.script = texts("Wait.<to", 'ol_call>{"name": "weather", "argu', 'ments": {}}</tool_call>')
    tools = json.dumps([{"type": "function", "function": {"name": "weather"}}])
    trace = chain.ask(parsing.chat(inputs({}, text_input="Rain?", tools=tools)))
    [call] = json.loads(trace.bodies(ToolCalls, "front")[0].json)
    assert (trace.text, call["function"]) == ("Wait.", {"name": "weather", "arguments": "{}"})
    assert b"weather" in triton.requests[0]["text_input"][0]
    triton.script = texts('{"name": "wea', 'ther", "parameters": {}}')  # as Llama writes one
    trace = chain.ask(parsing.chat(inputs({}, text_input="Rain?", tools=tools)))
    assert (trace.text, trace.bodies(Done, "front")[0].reason) == ("", "tool_calls")
    triton.script = [*texts("One, t", "wo, three"), "never read"]
    assert chain.ask(chat("Count.", stop=" two")).text == "One,"


def test_what_fails_or_cannot_be_passed_on_is_named(triton, chain):
    triton.script = [*texts("Half"), "out of memory"]
    assert "the LLM big failed: out of memory" in failure(chain.ask(chat("Hi"))).message
    triton.config = TENSORRT
    for request, field in [
        (chat("Hi", logprobs=True), "sampling_parameters.logprobs"),
        (chat("Hi", presence_penalty=1), "sampling_parameters.presence_penalty"),
        (chat("Hi", response_format={"type": "json_object"}), "sampling_parameters.response_format"),
        (chat("Hi", files.picture(files.pixels(0))), "image"),
    ]:
        failed = failure(chain.ask(request))
        assert (failed.message.partition(": ")[0], failed.callers_fault) == (field, True)
    triton.config = STREAMING
    assert "big lacks text_input or stream" in failure(chain.ask(chat("Hi"))).message
