"""The files of a CosyVoice3 folder: pickled weights, and a Qwen2 tokenizer that lacks the makers' own tokens."""

import unicodedata
from pathlib import Path
from typing import Any

from tokenizers import AddedToken

from omnitriton.families.cosyvoice3.config import CONFIG_FILE, TEXT_FOLDER
from omnitriton.layers.weights import Weights, with_length
from omnitriton.loading.checkpoint import Checkpoint
from omnitriton.loading.pickled_weights import PickledWeights
from omnitriton.loading.tokenizer import read_tokenizer
from omnitriton.loading.weights import RandomWeights
from omnitriton.ops.device import Device
from omnitriton.protocol.errors import SetupError

END_OF_PROMPT = "<|endofprompt|>"
QWEN_TOKENS = {"<|endoftext|>": 151643, "<|im_start|>": 151644, "<|im_end|>": 151645}
SOUNDS = (
    "[breath] <strong> </strong> [noise] [laughter] [cough] [clucking] [accent] [quick_breath] <laughter> </laughter> "
    "[hissing] [sigh] [vocalized-noise] [lipsmack] [mn]"
)
VOWELS = "AA AE AH AO AW AY EH ER EY IH IY OW OY UH UW"
CONSONANTS = "B CH D DH F G HH JH K L M N NG P R S SH T TH V W Y Z ZH"
PINYIN = {  # by the tones that each comes in; a star follows the letter that takes the mark
    "0": "b c ch d f g h j k l m n p q r s sh t w x y z zh",
    "01234": "a* a*i a*n a*ng a*o e* e*i e*n e*ng i* ia*n i*n i*ng iu* o* o*ng o*u u* ua*ng ue* u*n uo*",
    "1234": "ia* ia*ng ia*o ie* io*ng ua* ua*i ua*n ui*",
    "234": "e*r ü*",
    "4": "ve*",
}
TONE_MARKS = {"0": "", "1": "\u0304", "2": "\u0301", "3": "\u030c", "4": "\u0300"}


def own_tokens() -> list[str]:
    """In the order of their ids, which follow Qwen's."""
    english = [*(vowel + stress for vowel in VOWELS.split() for stress in ("", "0", "1", "2")), *CONSONANTS.split()]
    chinese = [
        unicodedata.normalize("NFC", sound.replace("*", TONE_MARKS[tone]))
        for tones, sounds in PINYIN.items()
        for sound in sounds.split()
        for tone in tones
    ]
    return [END_OF_PROMPT, *SOUNDS.split(), "<|endofsystem|>", *(f"[{sound}]" for sound in sorted(english + chinese))]


def text_model(checkpoint: Checkpoint) -> Checkpoint:
    if not checkpoint.has(f"{TEXT_FOLDER}/config.json"):
        raise SetupError(f"{checkpoint.name} lacks {TEXT_FOLDER}/config.json")
    return Checkpoint(str(checkpoint.folder / TEXT_FOLDER), checkpoint.dummy)


def read_cosy_tokenizer(checkpoint: Checkpoint) -> Any:
    """Sounds and phonemes are not special tokens here, so that a caller's text may have them."""
    tokenizer = read_tokenizer(text_model(checkpoint), max(QWEN_TOKENS.values()) + 1, QWEN_TOKENS)
    tokens = [*QWEN_TOKENS, *own_tokens()]
    tokenizer.add_tokens([AddedToken(text, special=text.startswith("<|"), normalized=False) for text in tokens])
    return tokenizer


def open_pickle(checkpoint: Checkpoint, device: Device, name: str) -> Weights:
    return RandomWeights(device) if checkpoint.dummy else _FoldedWeights(device, *checkpoint.files(name))


class _FoldedWeights(PickledWeights):
    """Only some convolutions are saved with weight normalisation, so each gets a plain weight."""

    shapes_from = CONFIG_FILE

    def __init__(self, device: Device, path: Path) -> None:
        super().__init__(device, path)
        for key, gain in list(self._tensors.items()):
            if key.endswith(".weight_g"):
                name = key.removesuffix("_g")
                self._tensors[name] = with_length(self._tensors[f"{name}_v"], gain)
