"""Servers on the loopback that say what a test tells them to, and a thinker in front of an LLM."""

import json
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import grpc
import numpy as np
from google.protobuf import text_format
from tritonclient.grpc import model_config_pb2, service_pb2, service_pb2_grpc
from tritonclient.utils import deserialize_bytes_tensor, serialize_byte_tensor, triton_to_np_dtype

from omnitriton.families import registry
from omnitriton.protocol.messages import Done, Failed
from omnitriton.protocol.settings import Settings
from tests.support.servers import wait_for
from tools.local_chain import LocalChain


def event(finish_reason=None, **delta):
    return data({"choices": [{"index": 0, "delta": delta, "finish_reason": finish_reason}]})


def data(chunk):
    return f"data: {json.dumps(chunk, ensure_ascii=False)}\n\n"


DONE = "data: [DONE]\n\n"


class ScriptedLlm(ThreadingHTTPServer):
    """`script(body)` gives the pieces of a stream, or a status and a whole body."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}/v1"
        self.requests = []
        self.hang_ups = 0
        self.script = lambda body: [event(content="Fine."), event("stop"), DONE]


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.requests.append((self.path, self.headers, body))
        answer = self.server.script(body)
        status, pieces = (answer[0], answer[1:]) if isinstance(answer, tuple) else (200, answer)
        self.send_response(status)
        self.send_header("Content-Type", "application/json" if isinstance(answer, tuple) else "text/event-stream")
        self.end_headers()
        with suppress(ConnectionError):
            for piece in pieces:
                self.wfile.write(piece if isinstance(piece, bytes) else piece.encode())
            return
        self.server.hang_ups += 1

    def log_message(self, *_):
        pass


@contextmanager
def scripted_llm():
    with ScriptedLlm() as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def tensor_specs(kind, **types):
    """As in a config.pbtxt."""
    optional = " optional: true" * (kind == "input")
    return "".join(
        f'{kind} {{ name: "{name}" data_type: TYPE_{each} dims: [ -1 ]{optional} }}\n' for name, each in types.items()
    )


STREAMING = 'backend: "python" model_transaction_policy { decoupled: true } instance_group { kind: KIND_CPU }\n'
COMMON = tensor_specs("input", text_input="STRING", stream="BOOL", exclude_input_in_output="BOOL")
VLLM = STREAMING + COMMON + tensor_specs("input", sampling_parameters="STRING", image="STRING")
VLLM += tensor_specs("input", return_finish_reason="BOOL")
VLLM += tensor_specs("output", text_output="STRING", finish_reason="STRING")
TENSORRT = STREAMING + COMMON + "max_batch_size: 8\n"
TENSORRT += tensor_specs("input", max_tokens="INT32", top_k="INT32", top_p="FP32", temperature="FP32")
TENSORRT += tensor_specs("input", random_seed="UINT64")


class ScriptedTriton(service_pb2_grpc.GRPCInferenceServiceServicer):
    """`script` has each response's outputs, or an error's text."""

    def __init__(self):
        self.config = VLLM
        self.script = []
        self.requests = []

    def ModelConfig(self, request, context):
        config = text_format.Parse(self.config, model_config_pb2.ModelConfig(name=request.name))
        return service_pb2.ModelConfigResponse(config=config)

    def ModelStreamInfer(self, requests, context):
        request = next(requests)
        pairs = zip(request.inputs, request.raw_input_contents, strict=True)
        self.requests.append({tensor.name: _values(tensor, raw) for tensor, raw in pairs})
        for outputs in self.script:
            yield _response(outputs)


def _values(tensor, raw):
    kind = tensor.datatype
    flat = deserialize_bytes_tensor(raw) if kind == "BYTES" else np.frombuffer(raw, triton_to_np_dtype(kind))
    return flat.reshape(tensor.shape).tolist()


def _response(outputs):
    if isinstance(outputs, str):
        return service_pb2.ModelStreamInferResponse(error_message=outputs)
    response = service_pb2.ModelInferResponse()
    for name, value in outputs.items():
        is_text = isinstance(value, str)
        response.outputs.add(name=name, datatype="BYTES" if is_text else "UINT32", shape=[1])
        raw = serialize_byte_tensor(np.array([value], object)).item() if is_text else np.uint32(value).tobytes()
        response.raw_output_contents.append(raw)
    return service_pb2.ModelStreamInferResponse(infer_response=response)


@contextmanager
def scripted_triton():
    triton = ScriptedTriton()
    server = grpc.server(ThreadPoolExecutor(2))
    service_pb2_grpc.add_GRPCInferenceServiceServicer_to_server(triton, server)
    triton.url = f"grpc://127.0.0.1:{server.add_insecure_port('127.0.0.1:0')}"
    server.start()
    yield triton
    server.stop(0)


class RemoteChain(LocalChain):
    """Its thinker answers from a thread of its own."""

    def until(self, condition):
        def holds():
            while self.turn():
                pass
            return condition()

        wait_for(holds)

    def ask(self, chat):
        _, trace = self.start(chat, next(iter(self.loops)))
        self.until(lambda: is_over(trace) and not any(loop.streams for loop in self.loops.values()))
        return trace


def is_over(trace):
    ends = [source for source, _, body in trace.sent if isinstance(body, Done)]
    return "thinker" in ends or bool(trace.bodies(Failed, "front"))


def failure(trace):
    [failed] = trace.bodies(Failed, "front")
    return failed


@contextmanager
def remote_chain(url, stages=("thinker",), **settings):
    chosen = Settings(**{"llm_url": url, "llm_model": "big", "device": "cpu"} | settings)
    chain = RemoteChain({stage: registry.build_worker(stage, chosen) for stage in stages})
    yield chain
    chain.workers["thinker"].close()
