"""transformers' own Qwen2.5-Omni, run greedily and from our noise."""

from unittest import mock

import torch
import transformers

from omnitriton.families.qwen2_5_omni import SYSTEM_PROMPT
from omnitriton.families.qwen2_5_omni.token2wav import sample_noise
from tests.support.reference import Expected, under

SEED = 5
CODES_PER_FRAME = 4


def _keep_mask(talker, arguments, options):
    """Newer releases drop a mask of ones. The talker then leaves out its opening codes and its rotary positions."""
    if options.get("attention_mask") is None:
        given = options.get("inputs_embeds")
        cache = options.get("cache")
        length = cache.get_seq_length() + 1 if given is None else given.shape[1]
        options["attention_mask"] = torch.ones(1, length, dtype=torch.long)
    return arguments, options


class Reference:
    def __init__(self, folder):
        self.processor = transformers.AutoProcessor.from_pretrained(folder)
        self.model = transformers.Qwen2_5OmniForConditionalGeneration.from_pretrained(folder, dtype=torch.float32)
        self.model.talker.register_forward_pre_hook(_keep_mask, with_kwargs=True)
        self.model.talker._validate_model_kwargs = lambda _: None  # it is handed the pixels, and refuses them

    def run(
        self,
        messages,
        tokens,
        frames,
        voice="Chelsie",
        use_audio_in_video=False,
        forced=None,
        system=SYSTEM_PROMPT,
        **media,
    ):
        """With `forced`, the thinker replies with those tokens."""
        messages = under(system, messages) if system else messages
        text = self.processor.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
        if "videos" in media:
            media |= {"fps": 2, "use_audio_in_video": use_audio_in_video}
        if use_audio_in_video and hasattr(self.processor, "load_audio_from_video"):  # newer releases must be told
            media |= {"audio_from_video_indices": [0]}
        inputs = self.processor(text=text, return_tensors="pt", **media)
        prompt = inputs["input_ids"][0].tolist()
        if forced:
            inputs["thinker_prefix_allowed_tokens_fn"] = lambda _, ids: [[*forced, 0][len(ids) - len(prompt)]]
        with mock.patch.object(self.model.token2wav, "forward", return_value=torch.zeros(1)) as decode:
            sequences, _ = self.model.generate(
                **inputs,
                speaker=voice,
                generation_mode="audio",
                use_audio_in_video=use_audio_in_video,
                thinker_max_new_tokens=tokens + 1,  # it never speaks its last token
                thinker_do_sample=False,
                talker_max_new_tokens=frames * CODES_PER_FRAME,
                talker_do_sample=False,
            )
        reply = sequences[0, len(prompt) : -1].tolist()
        codes = decode.call_args.args[0]
        text = self.processor.tokenizer.decode(reply, skip_special_tokens=True)
        return Expected(prompt, reply, text, codes.T.tolist(), self.decode(codes[0].tolist(), voice))

    @torch.no_grad()
    def decode(self, codes, voice="Chelsie"):
        """All of them in one pass."""
        speaker = self.model.speaker_map[voice]
        noise = sample_noise(SEED, 0, 2 * len(codes), 24, 80)
        with mock.patch("torch.randn", return_value=noise[None]):
            return self.model.token2wav(torch.tensor([codes]), speaker["cond"], speaker["ref_mel"]).numpy() * 32767
