"""Qwen-Image's DiT: text and picture have weights of their own in every block."""

from typing import Any

import numpy as np
import torch
from diffusers.pipelines.qwenimage.pipeline_qwenimage import calculate_shift
from torch import Tensor

from omnitriton.kernels.packing import JointHeads
from omnitriton.layers.joint_dit import JointBlock, Stream
from omnitriton.protocol.errors import SetupError
from omnitriton.protocol.messages import DitRequest
from omnitriton.protocol.parameters import DiffusionParameters
from omnitriton.stages.arrays import to_array
from omnitriton.stages.diffusion.components import Components
from omnitriton.stages.diffusion.flow_matching import PATCH, Branch, FlowMatchingWorker, FlowRun, to_tokens


class QwenDit(FlowMatchingWorker):
    """Owns the transformer's weights and the runs in progress. The dit stage's engine thread runs it."""

    def __init__(self, components: Components) -> None:
        model = components.load("transformer")
        if model.config.guidance_embeds or model.config.use_additional_t_cond:
            raise SetupError("a Qwen-Image DiT with guidance_embeds or use_additional_t_cond is not supported")
        components.add_loras(components.pipeline(transformer=model))
        self.groups = 3 if model.config.zero_cond_t else 2  # later Edit models see references as free of noise
        super().__init__(components, model)

    def take_block(self, index: int, block: Any) -> JointBlock:
        own = block.attn
        projections = self.projections
        text = Stream(
            projections, [own.add_q_proj, own.add_k_proj, own.add_v_proj], own.to_add_out, block.txt_mlp, False
        )
        picture = Stream(projections, [own.to_q, own.to_k, own.to_v], own.to_out[0], block.img_mlp, True)
        gains = torch.stack([norm.weight for norm in (own.norm_added_q, own.norm_added_k, own.norm_q, own.norm_k)])
        heads = JointHeads(own.heads, gains.shape[1], block.img_norm1.eps, centred=False, halves=False)
        del block.attn, block.txt_mlp, block.img_mlp
        return JointBlock(projections, index, heads, [text, picture], gains.unflatten(0, (2, 2)))

    def warm_up_request(self) -> DitRequest:
        config = self.model.config
        prompt = torch.ones(8, config.joint_attention_dim)
        noise = torch.ones(1, config.out_channels, 64, 64)
        given = DiffusionParameters(num_inference_steps=2, true_cfg_scale=2)
        return DitRequest(given, prompts=[to_array(prompt)] * 2, noise=to_array(noise))

    def schedule(self, scheduler: Any, steps: int, tokens: int) -> None:
        config = scheduler.config
        shift = calculate_shift(
            tokens, config.base_image_seq_len, config.max_image_seq_len, config.base_shift, config.max_shift
        )
        scheduler.set_timesteps(sigmas=np.linspace(1, 1 / steps, steps), mu=shift)

    def make_branches(self, run: FlowRun) -> list[Branch]:
        model = self.model
        branches = []
        shapes = [run.noise.shape, *(each.shape for each in run.opening.references)]
        grids = [(1, rows // PATCH, columns // PATCH) for _, rows, columns in shapes]
        references = tuple(self.embed(to_tokens(self.tensor(each))) for each in run.opening.references)
        for prompt in map(self.tensor, run.opening.prompts):
            rotations = model.pos_embed([grids], max_txt_seq_len=len(prompt), device=self.device.place)
            picture_rope, text_rope = (torch.view_as_real(each).mT for each in rotations)
            branches.append(Branch(model.txt_in(model.txt_norm(prompt)), text_rope, picture_rope, None, references))
        return branches

    def embed(self, tokens: Tensor) -> Tensor:
        return self.model.img_in(tokens)

    def modulations(self, run: FlowRun, times: Tensor) -> tuple[Tensor, Tensor]:
        times = torch.cat([times, times.new_zeros(1)]).to(self.device.dtype) / 1000
        embedded = self.model.time_text_embed(times, times)
        mods = []
        for block in self.model.transformer_blocks:
            text = block.txt_mod(embedded)
            picture = block.img_mod(embedded)
            mods += [text, picture, picture[-1:].expand_as(picture)][: self.groups]
        return embedded[:-1], torch.stack(mods, 1)[:-1].unflatten(2, (6, -1)).unflatten(1, (-1, self.groups))

    def guide(self, run: FlowRun, positive: Tensor, negative: Tensor) -> Tensor:
        guided = negative.lerp(positive, run.opening.parameters.true_cfg_scale or 1)
        return guided * (positive.norm(dim=1, keepdim=True) / guided.norm(dim=1, keepdim=True))
