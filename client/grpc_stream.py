"""Streams a spoken reply with plain tritonclient: python grpc_stream.py "Why is the sky blue?" [HOST:PORT]"""

import queue
import sys
import wave

import numpy as np
import tritonclient.grpc as triton

question = sys.argv[1]
url = sys.argv[2] if len(sys.argv) > 2 else "localhost:8001"
text = triton.InferInput("text_input", [1], "BYTES").set_data_from_numpy(np.array([question.encode()], object))
responses = queue.SimpleQueue()

with triton.InferenceServerClient(url) as client, wave.open("reply.wav", "wb") as wav:
    wav.setparams((1, 2, 24_000, 0, "NONE", ""))
    client.start_stream(lambda result, error: responses.put(error or result))
    client.async_stream_infer("chat", [text], parameters={"max_tokens": 40})
    while True:
        if isinstance(response := responses.get(), Exception):
            raise response
        if (delta := response.as_numpy("text_output")) is not None:
            print(delta[0].decode(), end="", flush=True)
        if (samples := response.as_numpy("audio_output")) is not None:
            wav.writeframes(samples.tobytes())
        if response.as_numpy("finish_reason") is not None:
            break
print("\nSaved reply.wav")
