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

from omnitriton.distributed.ranks import RankGroup
from omnitriton.families.pipelines import wan
from omnitriton.families.pipelines.preprocessing import DENOISERS
from omnitriton.layers.projection import Projection, ProjectionContext
from omnitriton.ops.joint import JointOps
from omnitriton.protocol.errors import SetupError
from omnitriton.stages.diffusion.components import Components, is_dit, repeated_blocks
from omnitriton.stages.diffusion.parallel import attempt, check_ranks, start_ranks, step_ranks

MISPLANNED = ("LTX2VideoTransformer3DModel",)  # diffusers has a plan to divide their sequences, which fails
# These call their DiT once for each branch of guidance, and do not look at the first result until they have both.
PAIRED = ("WanPipeline", "WanImageToVideo", "WanVACE", "Helios", "HunyuanVideo15")

Call = tuple[tuple[Any, ...], dict[str, Any]]


class Models:
    """Owns one rank's components. On rank 0 the engine thread and the runs' threads call it, one at a time.

    On the other ranks, the process's main thread does.
    """

    def __init__(self, components: Components, names: Iterable[str]) -> None:
        self._components = components
        self._settings = components.settings
        self.loaded = {name: components.load(name) for name in names}
        # Some pipelines cannot be made without their VAE's config.
        self.pipeline = components.pipeline(
            **{"vae": self.loaded.get("vae") or components.empty_model("vae")} | self.loaded
        )
        self._dits = {name: self.loaded[name] for name in DENOISERS if name in self.loaded}
        self._forwards: dict[str, Any] = {}  # with several ranks, the DiTs' own
        self._thread = threading.local()
        self._check()
        components.add_loras(self.pipeline)
        whole = self._settings.ulysses_degree == 1
        self.fused = whole and bool(self._dits) and all(map(wan.can_fuse, self._dits.values()))
        ops = components.device.ops if self.fused else JointOps()  # which the compiler can fuse
        for model in self._dits.values():
            if components.wants_fp8():
                _quantise(model, ProjectionContext(ops, components.device.place, components.weight_device, fp8=True))
            if self.fused:
                wan.fuse(model, components.device.ops)
        if self.fused and "vae" in self.loaded:
            wan.use_channels_last(self.loaded["vae"])
        for name, part in self.loaded.items():
            if is_dit(name):
                components.place_blocks(part, [*repeated_blocks(part).values()])
            elif isinstance(part, torch.nn.Module):
                components.place_model(part)
        if components.device.is_cuda:
            torch.backends.cuda.enable_cudnn_sdp(True)  # lengths repeat here, step after step

    def start_other_ranks(self) -> RankGroup:
        """Starts the other ranks, if there are any. From then on they take part in every call of a DiT."""
        ranks = start_ranks(self._components, self, partial(Models, names=list(self._dits)))
        for name in self._forwards:
            self._dits[name].forward = partial(self._parallel_forward, ranks, name)
        return ranks

    def bind_thread(self, pipeline: Any) -> None:
        """Says whose calls this thread will make."""
        self._thread.pipeline = pipeline
        self._thread.pending = None

    def join(self) -> None:
        degree = self._settings.ulysses_degree
        shape = self._settings.cfg_parallel_size, 1, degree
        self._cfg_rank = dist.get_rank() // degree
        if degree > 1:
            place = self._components.device.place
            plan = ContextParallelConfig(1, degree, ulysses_anything=True)
            mesh = init_device_mesh(place.type, shape, mesh_dim_names=("half", *plan.mesh_dim_names))
            config = ParallelConfig(plan)
            config.setup(dist.get_rank(), dist.get_world_size(), place, mesh=mesh)
            for model in self._dits.values():
                _divide_sequences(model, config)
        self._forwards = {name: model.forward for name, model in self._dits.items()}

    def forward(self, name: str, calls: list[Call]) -> list[Any] | None:
        """Each half of the ranks makes one call, and rank 0 gets what each gave."""
        outputs: list[Any] = []

        def work() -> None:
            outputs.extend(self._forwards[name](*args, **named) for args, named in calls[self._cfg_rank :][:1])

        if not attempt(work, self._settings, self._components.device.place):
            return None
        if len(calls) == 2:
            second = outputs[0][0].clone(memory_format=torch.contiguous_format)
            dist.broadcast(second, self._settings.ulysses_degree)
            outputs.append((second,))
        return outputs

    def _parallel_forward(self, ranks: RankGroup, name: str, *args: Any, **named: Any) -> Any:
        """A guided step's first call waits for its second. It gets an empty tensor, which is filled in then."""
        own = self._thread
        if own.pending:
            call, empty = own.pending
            own.pending = None
            first, second = step_ranks(ranks, "forward", name, [call, (args, named)])
            empty.data = first[0]
            return second
        if self._settings.cfg_parallel_size > 1 and _is_guided(own.pipeline):
            own.pending = (args, named), self._components.device.empty(0)
            return (own.pending[1],)
        return step_ranks(ranks, "forward", name, [(args, named)])[0]

    def set_lora(self, name: str | None, scale: float | None) -> None:
        owner = self.pipeline if hasattr(self.pipeline, "set_adapters") else self.pipeline.transformer
        if name:
            owner.enable_lora()
            owner.set_adapters(name, 1.0 if scale is None else scale)
        else:
            owner.disable_lora()

    def _check(self) -> None:
        settings = self._settings
        pipeline = self._components.pipeline_class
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
    """As diffusers' `enable_parallelism`, which picks a GPU by itself and fails where there is none."""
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


def _quantise(model: Any, projections: ProjectionContext) -> None:
    """The attention and MLP layers of the repeated blocks. An adapter stays as it is, around its layer."""
    for block in [each for each in model.modules() if type(each).__name__ in model._repeated_blocks]:
        for name, layer in list(block.named_modules()):
            wanted = isinstance(layer, torch.nn.Linear) and not any(word in name for word in ("lora_", "norm", "mod"))
            if wanted and layer.in_features % 16 == layer.out_features % 16 == 0:
                block.set_submodule(name, Projection(projections, layer, large=True))
