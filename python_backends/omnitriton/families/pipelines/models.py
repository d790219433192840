"""A pipeline's models on one rank of the dit stage. The ranks after the first hold only its DiTs."""

import threading
from collections.abc import Iterable
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from diffusers import ContextParallelConfig, ParallelConfig
from diffusers.hooks.context_parallel import apply_context_parallel
from diffusers.models._modeling_parallel import ContextParallelOutput, gather_size_by_comm
from torch.distributed.device_mesh import init_device_mesh

from omnitriton.errors import SetupError
from omnitriton.families.drawing.parts import Parts
from omnitriton.families.drawing.ranks import Ranks, attempt, check_ranks
from omnitriton.families.pipelines.planning import DENOISERS
from omnitriton.layers.joint_ops import JointOps
from omnitriton.layers.projection import Projection, Workshop

MISPLANNED = ("LTX2VideoTransformer3DModel",)  # diffusers has a plan to divide their sequences, which fails
# These call their DiT once for each branch of guidance, and do not look at the first result until they have both.
PAIRED = ("WanPipeline", "WanImageToVideo", "WanVACE", "Helios", "HunyuanVideo15")

Call = tuple[tuple[Any, ...], dict[str, Any]]


class Models:
    def __init__(self, parts: Parts, names: Iterable[str]) -> None:
        self._parts, self._settings = parts, parts.settings
        self.loaded = {name: parts.load(name) for name in names}
        # Some pipelines cannot be made without their VAE's config.
        self.pipeline = parts.pipeline(**{"vae": self.loaded.get("vae") or parts.outline("vae")} | self.loaded)
        self._dits = {name: self.loaded[name] for name in DENOISERS if name in self.loaded}
        self._forwards: dict[str, Any] = {}  # with several ranks, the DiTs' own
        self._thread = threading.local()
        self._check()
        parts.add_loras(self.pipeline)
        for model in self._dits.values() if parts.wants_fp8() else ():
            _quantise(model, Workshop(JointOps(), parts.device.place, parts.home, fp8=True))
        for part in self.loaded.values():
            if isinstance(part, torch.nn.Module):
                parts.settle(part)
        if parts.device.is_cuda:
            torch.backends.cuda.enable_cudnn_sdp(True)  # lengths repeat here, step after step

    def lead(self) -> Ranks:
        """Starts the other ranks, if there are any. From then on they take part in every call of a DiT."""
        ranks = Ranks(self._parts, self, partial(Models, names=list(self._dits)))
        for name in self._forwards:
            self._dits[name].forward = partial(self._spread, ranks, name)
        return ranks

    def serve(self, pipeline: Any) -> None:
        """Says whose calls this thread will make."""
        self._thread.pipeline, self._thread.held = pipeline, None

    def join(self) -> None:
        shape = self._settings.cfg_parallel_size, 1, (degree := self._settings.ulysses_degree)
        self._half = dist.get_rank() // degree
        if degree > 1:
            place, plan = self._parts.device.place, ContextParallelConfig(1, degree, ulysses_anything=True)
            mesh = init_device_mesh(place.type, shape, mesh_dim_names=("half", *plan.mesh_dim_names))
            (config := ParallelConfig(plan)).setup(dist.get_rank(), dist.get_world_size(), place, mesh=mesh)
            for model in self._dits.values():
                _divide_sequences(model, config)
        self._forwards = {name: model.forward for name, model in self._dits.items()}

    def forward(self, name: str, calls: list[Call]) -> list[Any] | None:
        """Each half of the ranks makes one call, and rank 0 gets what each gave."""
        outputs: list[Any] = []

        def work() -> None:
            outputs.extend(self._forwards[name](*args, **named) for args, named in calls[self._half :][:1])

        if not attempt(work, self._settings, self._parts.device.place):
            return None
        if len(calls) == 2:
            second = outputs[0][0].clone(memory_format=torch.contiguous_format)
            dist.broadcast(second, self._settings.ulysses_degree)
            outputs.append((second,))
        return outputs

    def _spread(self, ranks: Ranks, name: str, *args: Any, **named: Any) -> Any:
        """A guided step's first call waits for its second. It gets an empty tensor, which is filled in then."""
        own = self._thread
        if own.held:
            (call, empty), own.held = own.held, None
            first, second = ranks.run("forward", name, [call, (args, named)])
            empty.data = first[0]
            return second
        if self._settings.cfg_parallel_size > 1 and _is_guided(own.pipeline):
            own.held = (args, named), self._parts.device.empty(0)
            return (own.held[1],)
        return ranks.run("forward", name, [(args, named)])[0]

    def set_lora(self, name: str | None, scale: float | None) -> None:
        owner = self.pipeline if hasattr(self.pipeline, "set_adapters") else self.pipeline.transformer
        if name:
            owner.enable_lora()
            owner.set_adapters(name, 1.0 if scale is None else scale)
        else:
            owner.disable_lora()

    def _check(self) -> None:
        settings, pipeline = self._settings, self._parts.family.pipeline
        pairs = pipeline.startswith(PAIRED)
        divides = all(each._cp_plan and type(each).__name__ not in MISPLANNED for each in self._dits.values())
        ways = {"cfg_parallel_size": pairs, "ulysses_degree": divides}
        for key, works in ways.items():
            if getattr(settings, key) > 1 and not works:
                others = " or ".join([*(key for key in ways if ways[key]), "num_replicas"])
                raise SetupError(f"{key}: {pipeline} cannot be split that way; use {others}")
        for model in self._dits.values() if settings.ranks > 1 else ():
            check_ranks(settings, model.config.num_attention_heads)


def _is_guided(pipeline: Any) -> bool:
    return pipeline.guider.num_conditions == 2 if hasattr(pipeline, "guider") else pipeline.do_classifier_free_guidance


def _divide_sequences(model: Any, config: Any) -> None:
    """As diffusers' `enable_parallelism`, which picks a card by itself and fails where there is none."""
    for module in model.modules():
        if hasattr(getattr(module, "processor", None), "_parallel_config"):
            module.processor._parallel_config = config
    split = config.context_parallel_config
    gathers = {path: step for path, step in model._cp_plan.items() if isinstance(step, ContextParallelOutput)}
    apply_context_parallel(model, split, {path: step for path, step in model._cp_plan.items() if path not in gathers})
    for path, step in gathers.items():
        model.get_submodule(path).register_forward_hook(
            partial(_gather, split._ulysses_mesh.get_group(), step.gather_dim)
        )


def _gather(group: Any, axis: int, _module: Any, _args: Any, own: torch.Tensor) -> torch.Tensor:
    """Joins the ranks' rows. diffusers does it with an all-gather, which on Gloo takes only equal parts."""
    rows = own.movedim(axis, 0)
    sizes = gather_size_by_comm(len(rows), group)
    whole = rows.new_empty(sum(sizes), *rows.shape[1:])
    dist.all_to_all_single(whole, torch.cat([rows] * len(sizes)).contiguous(), sizes, [len(rows)] * len(sizes), group)
    return whole.movedim(0, axis).contiguous()


def _quantise(model: Any, shop: Workshop) -> None:
    """The attention and MLP layers of the repeated blocks. An adapter stays as it is, around its layer."""
    for block in [each for each in model.modules() if type(each).__name__ in model._repeated_blocks]:
        for name, layer in list(block.named_modules()):
            wanted = isinstance(layer, torch.nn.Linear) and not any(word in name for word in ("lora_", "norm", "mod"))
            if wanted and layer.in_features % 16 == layer.out_features % 16 == 0:
                block.set_submodule(name, Projection(shop, layer, large=True))
