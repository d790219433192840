"""What a Qwen2.5-Omni checkpoint holds besides its config and weights: processors and speakers."""

from typing import Any, NamedTuple

from torch import Tensor

from omnitriton.families.qwen2_5_omni import SPEAKERS_FILE, VOICES
from omnitriton.layers.weights import Weights
from omnitriton.loading.checkpoint import Checkpoint
from omnitriton.loading.models import read_pickle
from omnitriton.loading.processors import Processors
from omnitriton.protocol.errors import SetupError

END_OF_TURN = 151645
PROCESSORS = Processors(
    "Qwen2_5OmniProcessor",
    {"vision_start_token_id": 151652, "vision_end_token_id": 151653},
    lambda _: {"<|im_start|>": 151644, "<|im_end|>": END_OF_TURN, "system": 8948, "user": 872, "assistant": 77091},
)


class Speaker(NamedTuple):
    token: int  # that opens the talker's text
    embedding: Tensor  # [1, width]
    mel: Tensor  # [1, frames, mels] of a recording


def read_speakers(checkpoint: Checkpoint, config: Any, weights: Weights) -> dict[str, Speaker]:
    if checkpoint.dummy:
        dit = config.token2wav_config.dit_config
        first = config.talker_config.tts_text_start_token_id
        return {
            name: Speaker(first - at, weights.take(name, 1, dit.enc_emb_dim), weights.take(name, 1, 400, dit.mel_dim))
            for at, name in enumerate(VOICES)
        }
    saved = {name.lower(): entry for name, entry in read_pickle(*checkpoint.files(SPEAKERS_FILE)).items()}
    if missing := [name for name in VOICES if name not in saved]:
        raise SetupError(f"{checkpoint.name}'s {SPEAKERS_FILE} has no speaker {missing[0]}")
    return {
        name: Speaker(int(saved[name]["bos_token"]), saved[name]["cond"], saved[name]["ref_mel"]) for name in VOICES
    }
