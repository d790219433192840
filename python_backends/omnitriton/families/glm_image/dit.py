"""GLM-Image's DiT: text and picture share each block's weights, and the picture's rows carry the ar stage's tokens."""

from typing import Any

import numpy as np
import torch
from diffusers.pipelines.glm_image.pipeline_glm_image import calculate_shift
from torch import Tensor

from omnitriton.kernels.packing import JointHeads
from omnitriton.layers.joint_dit import JointBlock, Stream, pack
from omnitriton.protocol.errors import RequestError
from omnitriton.protocol.messages import Array, DitRequest
from omnitriton.protocol.parameters import DiffusionParameters
from omnitriton.stages.arrays import to_array, to_tensor
from omnitriton.stages.diffusion.components import Components
from omnitriton.stages.diffusion.flow_matching import Branch, FlowMatchingWorker, FlowRun, to_tokens

LATENT_PIXELS = 8


class GlmDit(FlowMatchingWorker):
    """Owns the transformer's weights and the runs in progress. The dit stage's engine thread runs it."""

    groups = 2

    def __init__(self, components: Components) -> None:
        model = components.load("transformer")
        components.add_loras(components.pipeline(transformer=model))
        super().__init__(components, model)

    def take_block(self, index: int, block: Any) -> JointBlock:
        own = block.attn1
        width = self.model.config.attention_head_dim
        both = Stream(self.projections, [own.to_q, own.to_k, own.to_v], own.to_out[0], block.ff, True)
        heads = JointHeads(own.heads, width, block.norm2.eps, centred=True, halves=True)
        del block.attn1, block.ff
        return JointBlock(self.projections, index, heads, [both], torch.ones(2, 2, width))

    def warm_up_request(self) -> DitRequest:
        config = self.model.config
        tokens = to_array(torch.zeros(16, 16, dtype=torch.long))
        prompt = torch.ones(8, config.text_embed_dim)
        noise = torch.ones(1, config.in_channels, 64, 64)
        given = DiffusionParameters(num_inference_steps=2, guidance_scale=2)
        return DitRequest(given, prompts=[to_array(prompt)] * 2, noise=to_array(noise), tokens=[tokens])

    def schedule(self, scheduler: Any, steps: int, tokens: int) -> None:
        config = scheduler.config
        times = np.linspace(config.num_train_timesteps, 1, steps + 1)[:-1].astype(np.int64).astype(np.float32)
        shift = calculate_shift(tokens, config.base_image_seq_len, config.base_shift, config.max_shift)
        scheduler.set_timesteps(timesteps=times, sigmas=times / config.num_train_timesteps, mu=shift)

    def make_branches(self, run: FlowRun) -> list[Branch]:
        opening = run.opening
        branches = []
        rope = self._rope(run.noise)
        memories = [self._memory(*pair) for pair in zip(opening.references, opening.tokens[1:], strict=True)]
        memory = [torch.cat(rows) for rows in zip(*memories, strict=True)]
        for negative, prompt in enumerate(opening.prompts):
            text = self.model.glyph_projector(self.tensor(prompt))
            identity_rope = torch.eye(2, device=rope.device)[0, :, None].expand(len(text), *rope.shape[1:])
            prior = self._prior(opening.tokens[0], dropped=bool(negative))
            branches.append(Branch(text, identity_rope, rope, prior, memory=None if negative else memory))
        return branches

    def embed(self, tokens: Tensor) -> Tensor:
        return self.model.image_projector.proj(tokens)

    def modulations(self, run: FlowRun, times: Tensor) -> tuple[Tensor, Tensor]:
        return self._modulations(times - 1, run.noise)

    def guide(self, run: FlowRun, positive: Tensor, negative: Tensor) -> Tensor:
        return negative.lerp(positive, run.opening.parameters.guidance_scale or 1)

    def _modulations(self, times: Tensor, latents: Tensor) -> tuple[Tensor, Tensor]:
        size = times.new_tensor(latents.shape[1:]).expand(len(times), 2) * LATENT_PIXELS
        embedded = self.model.time_condition_embed(times, size, torch.zeros_like(size), self.device.dtype)
        mods = torch.stack([block.norm1.linear(embedded) for block in self.model.transformer_blocks], 1)
        return embedded, mods.unflatten(2, (6, 2, -1)).transpose(2, 3).flip(2).contiguous()  # the picture's came first

    def _rope(self, latents: Tensor) -> Tensor:
        return torch.stack(self.model.rope(latents[None]), 1).chunk(2, 2)[0].to(self.device.place)

    def _prior(self, tokens: Array, dropped: bool = False) -> Tensor:
        ids = to_tensor(tokens).repeat_interleave(2, 0).repeat_interleave(2, 1).flatten()
        if not 0 <= ids.min() <= ids.max() < self.model.config.prior_vq_quantizer_codebook_size:
            raise RequestError("in", "a token is not in the codebook")  # on the device, it would stop the stage
        return self.model.prior_projector(self.model.prior_token_embedding(ids.to(self.device.place)) * (not dropped))

    def _memory(self, reference: Array, tokens: Array) -> list[Tensor]:
        """Each block's keys and values for a picture that is free of noise, and sees only itself."""
        latents = self.tensor(reference)
        x = self.embed(to_tokens(latents)) + self._prior(tokens)
        rope = self._rope(latents)
        mods = self._modulations(torch.zeros(1, device=self.device.place), latents)[1][0]
        packing = pack([self.member(Branch(x[:0], rope[:0], rope), 0)])
        kept: list[Tensor] = []
        for block in self.blocks.transformer_blocks:  # one by one, which a step cache does not see
            x = block(x, mods, packing, kept)
        return kept
