"""A Triton model with the vLLM backend's tensors, which streams a script. It is the `model.py` of `vllm_model`."""

import json
import queue
import threading
import time
from itertools import islice, repeat
from pathlib import Path

import numpy as np
import triton_python_backend_utils as pb

CALL = ["Let me look.", "<tool", '_call>{"name": "weather", ', '"arguments": {"city": "Oslo"}}</tool_call>']


def script(prompt):
    if "forever" in prompt:
        return repeat("On and on. ")
    if "sunny" in prompt:
        return ["It is ", "sunny ", "today."]
    if "weather" in prompt:
        return CALL
    return [f"{word} " for word in prompt.split("user\n")[-1].split("<|im_end|>")[0].split()]


class TritonPythonModel:
    """One thread owns the senders, and gives each reply a piece in turn."""

    def initialize(self, args):
        self.replies = queue.SimpleQueue()
        threading.Thread(target=self.run, daemon=True).start()

    def execute(self, requests):
        for request in requests:
            prompt = pb.get_input_tensor_by_name(request, "text_input").as_numpy()[0].decode()
            parameters = json.loads(pb.get_input_tensor_by_name(request, "sampling_parameters").as_numpy()[0])
            self.replies.put((request.get_response_sender(), islice(script(prompt), parameters["max_tokens"])))

    def run(self):
        while True:
            sender, pieces = self.replies.get()
            piece = None if sender.is_cancelled() else next(pieces, None)
            if piece is None:
                sender.send(response("", "stop"), pb.TRITONSERVER_RESPONSE_COMPLETE_FINAL)
            elif piece == "fail ":
                error = pb.InferenceResponse(error=pb.TritonError("out of memory"))
                sender.send(error, pb.TRITONSERVER_RESPONSE_COMPLETE_FINAL)
            else:
                sender.send(response(piece, "None"))
                self.replies.put((sender, pieces))
                time.sleep(0.02 * piece.startswith("On"))
            Path(pb.get_model_dir(), "running").write_text(str(self.replies.qsize()))


def response(text, reason):
    values = {"text_output": text, "finish_reason": reason}
    return pb.InferenceResponse([pb.Tensor(name, np.array([value.encode()], object)) for name, value in values.items()])
