"""The `voices` model: it adds, lists and removes cloned voices."""

import json
from pathlib import Path
from typing import Any

import triton_python_backend_utils as pb

from omnitriton.backends.fronts.parsing import Inputs
from omnitriton.backends.transport import triton_utils
from omnitriton.media.audio import read_reference
from omnitriton.media.voice_store import VoiceStore, canonical
from omnitriton.protocol.errors import RequestError
from omnitriton.protocol.messages import Capabilities, Envelope
from omnitriton.protocol.topology import SPEECH_CHAIN


class VoicesFront:
    def initialize(self, args: dict[str, str]) -> None:
        self._settings = triton_utils.configuration(args)[0]
        self._ensemble = triton_utils.name_prefix(args, "voices") + SPEECH_CHAIN.name

    def execute(self, requests: list[Any]) -> list[Any]:
        return [self._answer(Inputs(triton_utils.input_values(request), self._settings)) for request in requests]

    def _answer(self, inputs: Inputs) -> Any:
        try:
            inputs.check_size()
            inputs.check_length("ref_text", len(inputs.verbatim("ref_text")), "max_prompt_characters")
            talker, *_ = triton_utils.send_envelope(self._ensemble, Envelope("voices", reports=[])).reports or []
            store = VoiceStore(Path(talker.voice_folder))
            _act(inputs, talker.capabilities, store)
            kinds = dict.fromkeys(store.names(), "cloned") | dict.fromkeys(talker.capabilities.voices, "preset")
        except RequestError as error:
            return triton_utils.refusal(error)
        except (triton_utils.BrokenChain, OSError) as error:
            return triton_utils.error_response(f"the voices could not be reached: {error}")
        listing = [{"name": name, "kind": kind} for name, kind in kinds.items()]
        return pb.InferenceResponse([triton_utils.text_tensor("voices", json.dumps(listing))])


def _act(inputs: Inputs, capabilities: Capabilities, store: VoiceStore) -> None:
    action = inputs.text("action") or "list"
    name = canonical(inputs.text("name") or "")
    clips = inputs.files("ref_audio")
    if action == "add":
        if "ref_audio" not in capabilities.speech_inputs:
            raise RequestError("action", "this model cannot clone voices; CosyVoice3 and Qwen3-TTS Base can")
        if name in capabilities.voices:
            raise RequestError("name", f"{name!r} is one of the model's own voices")
        if not clips:
            raise RequestError("ref_audio", "a voice needs a clip")
        store.add(name, read_reference(clips[0], inputs.text("ref_text")))
    elif action == "remove":
        store.remove(name)
    elif action != "list" or name or clips:
        raise RequestError("action", "expected add or remove with a name, or list with none")
