"""The dit stage. It computes only the pictures' rows, which attend to the caches that the ar stage has handed over."""

from dataclasses import dataclass, field
from itertools import islice

import torch
from torch import Tensor

from omnitriton.engine.diffusion_scheduler import DenoisingRun
from omnitriton.families.bagel import Bagel
from omnitriton.families.bagel.backbone import Context, MixtureOfTransformers
from omnitriton.families.bagel.config import LATENT_SIDE, Config
from omnitriton.families.bagel.latents import LatentEmbedder
from omnitriton.kernels.operands import Linear
from omnitriton.layers.decoder import Decoder
from omnitriton.layers.weights import Weights
from omnitriton.protocol.errors import RequestError
from omnitriton.protocol.messages import DitRequest, KvContext, VaeRequest
from omnitriton.protocol.parameters import DiffusionParameters
from omnitriton.stages.arrays import to_array, to_tensor
from omnitriton.stages.diffusion.denoising import DenoisingWorker
from omnitriton.stages.diffusion.noise_schedule import shifted_sigmas
from omnitriton.stages.diffusion.patches import to_latents, to_tokens
from omnitriton.stages.diffusion.validation import check_limits

GUIDED_ABOVE = 0.4  # the noise level down to which a new picture is guided. An edit is guided throughout
EPS = 1e-8


@dataclass(eq=False)
class _Request:
    """What its pictures share."""

    opening: DitRequest
    sigmas: Tensor  # [steps + 1]
    contexts: list[Context] = field(default_factory=list)  # on the device, from its first step on

    @property
    def edits(self) -> bool:
        return self.opening.parameters.image_guidance_scale is not None

    def branches(self, step: int) -> list[Context]:
        return self.contexts if self.edits or self.sigmas[step] > GUIDED_ABOVE else self.contexts[:1]


@dataclass(eq=False, kw_only=True)
class BagelRun(DenoisingRun):
    request: _Request
    tokens: Tensor  # [rows, columns, channels of a token], float32


def velocity_head(weights: Weights, config: Config, generation: Decoder) -> Linear:
    return (weights / "llm2vae").affine(config.token_channels, config.llm.hidden_size, norm=generation.norm)


class BagelDit(DenoisingWorker[BagelRun]):
    """Owns the runs in progress and their contexts. The dit stage's engine thread runs it."""

    def __init__(
        self, family: Bagel, weights: Weights, decoders: tuple[Decoder, Decoder], embed: LatentEmbedder, marks: Tensor
    ) -> None:
        """`decoders` are those for understanding and for generation."""
        super().__init__(family.settings, weights.device)
        config = family.config
        heads = decoders[0].heads
        self._config = config
        self._mixture = MixtureOfTransformers(*decoders)
        self._embed = embed
        self._head = velocity_head(weights, config, decoders[1])
        self._marks = marks
        self._entry_shape = config.llm.num_hidden_layers, 2, heads.kv_count, heads.width
        if self.device.is_cuda:
            self._warm_up()

    def make_runs(self, opening: DitRequest) -> list[BagelRun]:
        given = opening.parameters
        multiple = self._config.token_pixels
        check_limits(given, self.settings, multiple, longest=LATENT_SIDE * multiple)
        if not opening.noise or not given.num_inference_steps or not self._is_valid(opening):
            raise RequestError("in", "the message is not for this model")
        request = _Request(opening, shifted_sigmas(given.num_inference_steps, given.flow_shift or 1))
        grids = [to_tokens(noise) for noise in to_tensor(opening.noise).float()]
        rows = len(opening.contexts) * grids[0].shape[:2].numel()
        return [BagelRun(rows, given.num_inference_steps, (), request=request, tokens=grid) for grid in grids]

    def advance(self, batch: list[BagelRun]) -> None:
        for run in batch:
            if not run.request.contexts:
                run.request.contexts = self._upload(run.request.opening.contexts)
                self.jobs[run].port.acknowledge()
        self._denoise(batch)

    def result(self, opening: DitRequest, runs: list[BagelRun]) -> VaeRequest | None:
        if any(run.done < run.steps for run in runs):
            return None
        return VaeRequest(opening.parameters, to_array(torch.stack([to_latents(run.tokens) for run in runs])))

    def _denoise(self, batch: list[BagelRun]) -> None:
        """Every branch of every run, in one pass."""
        contexts = []
        rows = []
        for run in batch:
            branches = run.request.branches(run.done)
            contexts += branches
            rows += [self._embed(run.tokens, float(run.request.sigmas[run.done]))] * len(branches)
        counts = [*map(len, rows)]
        hidden = self._mixture(torch.cat([self._marks] * len(rows) + rows), self._mixture.pack(contexts, counts))
        flows = iter(self.device.ops.linear(hidden, self._head, "logits").split(counts))
        stepped = [self._euler_step(run, [*islice(flows, len(run.request.branches(run.done)))]) for run in batch]
        for run, tokens in zip(batch, stepped, strict=True):
            run.tokens = tokens
            run.done += 1

    def _euler_step(self, run: BagelRun, flows: list[Tensor]) -> Tensor:
        request = run.request
        flow = _guided(request.opening.parameters, request.edits, *flows) if len(flows) > 1 else flows[0]
        interval = float(request.sigmas[run.done + 1] - request.sigmas[run.done])
        return run.tokens.to(flow.device).add(flow.view(run.tokens.shape), alpha=interval)

    def _upload(self, contexts: list[KvContext]) -> list[Context]:
        """One may be the start of another."""
        arrays = {each.entries for each in contexts}
        uploaded = {array: to_tensor(array).to(self.device.place, self.device.dtype) for array in arrays}
        return [
            Context([*uploaded[each.entries][: each.tokens].unbind(1)] if each.tokens else [], each.position)
            for each in contexts
        ]

    def _is_valid(self, opening: DitRequest) -> bool:
        """Anyone can call a stage, and a bad index on the device would stop it."""
        given = opening.parameters
        vae = self._config.vae
        noise = given.n, vae.z_channels, (given.height or 0) // vae.downsample, (given.width or 0) // vae.downsample
        longest = self._config.llm.max_position_embeddings
        return (
            bool(opening.noise and opening.noise.shape == noise)
            and 1 <= len(opening.contexts) <= 3
            and all(each.entries.shape[1:] == self._entry_shape for each in opening.contexts)
            and all(0 <= each.tokens <= each.entries.shape[0] <= longest for each in opening.contexts)
        )

    @torch.no_grad()
    def _warm_up(self) -> None:
        """Compiles the kernels, with guidance and without."""
        side = 32 * self._config.token_pixels
        given = DiffusionParameters(width=side, height=side, num_inference_steps=3, guidance_scale=2)
        noise = to_latents(torch.ones(32, 32, self._config.token_channels))[None]
        context = KvContext(to_array(torch.ones(8, *self._entry_shape)), 8, 8)
        [run] = self.make_runs(DitRequest(given, noise=to_array(noise), contexts=[context] * 2))
        run.request.contexts = self._upload(run.request.opening.contexts)
        for _ in range(run.steps):
            self._denoise([run])
        self.device.release_unused()


def _guided(
    given: DiffusionParameters, edits: bool, whole: Tensor, without_text: Tensor, without_pictures: Tensor | None = None
) -> Tensor:
    """Guidance by the text may not make the flow longer: an edit's in any token, or a new picture's as a whole."""
    guided = without_text.lerp(whole, given.guidance_scale or 1)
    over = 1 if edits else (0, 1)
    lengths = [torch.linalg.vector_norm(each, dim=over, keepdim=True) for each in (whole, guided)]
    guided *= (lengths[0] / (lengths[1] + EPS)).clamp(max=1)
    return guided if without_pictures is None else without_pictures.lerp(guided, given.image_guidance_scale or 1)
