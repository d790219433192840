"""Streams speech into a file and transcribes it, with the openai package: python openai_speech.py TEXT [HOST:PORT]"""

import os
import sys
from pathlib import Path

from openai import OpenAI

address = sys.argv[2] if len(sys.argv) > 2 else "localhost:8080"
file = Path("speech.mp3")
client = OpenAI(base_url=f"http://{address}/v1", api_key=os.environ.get("OMNITRITON_API_KEY", "none"))

with client.audio.speech.with_streaming_response.create(model="tts-1", voice="alloy", input=sys.argv[1]) as speech:
    speech.stream_to_file(file)
print(f"Saved {file}, which says:", client.audio.transcriptions.create(model="whisper-1", file=file).text)
