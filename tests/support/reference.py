"""transformers' own Qwen3-Omni, run greedily."""

from typing import NamedTuple
from unittest import mock

import numpy as np
import torch
import transformers

from omnitriton.families.qwen3_omni import SYSTEM_PROMPT

GREEDY = {"temperature": 0, "talker": {"temperature": 0}, "predictor": {"temperature": 0}}


def greedy(tokens, frames, **more):
    """Our sampling parameters for what `Reference.run` does."""
    return GREEDY | {"max_tokens": tokens, "talker": {"temperature": 0, "max_tokens": frames}} | more


def under(system, messages):
    """As the makers' demos do for a spoken reply."""
    return messages if messages[0]["role"] == "system" else [{"role": "system", "content": system}, *messages]


class Expected(NamedTuple):
    prompt: list[int]
    tokens: list[int]
    text: str
    codes: list[list[int]]
    audio: np.ndarray


class Reference:
    def __init__(self, folder):
        self.processor = transformers.AutoProcessor.from_pretrained(folder)
        self.model = transformers.Qwen3OmniMoeForConditionalGeneration.from_pretrained(folder, dtype=torch.float32)
        self.model.talker.config.audio_config = self.model.config.thinker_config.audio_config  # it crashes without

    def run(self, messages, tokens, frames, voice="ethan", use_audio_in_video=False, system=SYSTEM_PROMPT, **media):
        messages = under(system, messages) if system else messages
        text = self.processor.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
        if "videos" in media:
            media |= {"fps": 2, "use_audio_in_video": use_audio_in_video}
        if use_audio_in_video and hasattr(self.processor, "load_audio_from_video"):  # newer releases must be told
            media |= {"audio_from_video_indices": [0]}
        inputs = self.processor(text=text, return_tensors="pt", **media)
        codec = self.model.code2wav
        # It never speaks its last token, nor finishes its last frame, so it is asked for one more of each.
        with mock.patch.object(codec, "chunked_decode", side_effect=lambda codes, **_: codec(codes)) as decode:
            sequences, audio = self.model.generate(
                **inputs,
                speaker=voice,
                use_audio_in_video=use_audio_in_video,
                thinker_max_new_tokens=tokens + 1,
                thinker_do_sample=False,
                talker_max_new_tokens=frames + 1,
                talker_do_sample=False,
            )
        prompt = inputs["input_ids"][0].tolist()
        reply = sequences[0, inputs["input_ids"].shape[1] : -1].tolist()
        text = self.processor.tokenizer.decode(reply, skip_special_tokens=True)
        return Expected(prompt, reply, text, decode.call_args.args[0][0].T.tolist(), audio.flatten().numpy() * 32767)


def assert_same_audio(ours, expected, steps=2):
    assert len(ours) == len(expected)
    assert np.abs(ours.astype(float) - expected).max() <= steps
    assert np.std(expected) > 300, "the audio is too quiet to tell anything"
    assert np.mean(np.abs(expected) > 32_000) < 0.01, "the audio is clipped"
