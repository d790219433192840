"""The deploy file, as settings. Its keys are vLLM-Omni's where the meaning is the same."""

import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import msgspec

from omnitriton.launch.documents import Entry
from omnitriton.parameters import DrawParameters, Parameters, Sampling
from omnitriton.settings import PER_STAGE, SPLITS, Limits, Settings
from omnitriton.topology import LINE_OF, LINES

Values = dict[str, Any]

PLATFORMS = ("cuda", "cpu", "rocm", "npu", "xpu", "musa")
PATHS = ("model", "speech_model", "image_model", "transcriber")  # a folder is found from the file's own folder
INTERNAL = ("stages", "replica", "default_sampling_parameters", "default_draw_parameters")
DRAWING = ("vae_use_tiling", "enable_cpu_offload", "dit_quantization", "cache_backend")
RENAMED = {"quantization": "dit_quantization"}
LENGTHS = ("max_tokens", "min_tokens", "ignore_eos")
# vLLM-Omni's keys that mean nothing here.
IGNORED = re.compile(
    r"async_chunk|async_scheduling|(\w+_)?connectors|edges|pipeline|gpu_memory_utilization|kv_cache_memory_bytes"
    r"|trust_remote_code|compilation_config|enable_chunked_prefill|\w+_backend|attention_config|model_runner"
    r"|mm_processor_cache_gb|skip_mm_profiling|disable_\w+|profiler_config|worker_cls|scheduler_cls"
)
IGNORED_IN_SAMPLING = ("detokenize", "stop_token_ids", "output_kind", "skip_special_tokens", "extra_args")


def _shapes(struct: type[msgspec.Struct]) -> dict[str, Any]:
    return {field.name: field.type for field in msgspec.structs.fields(struct)}


SHAPES = {key: shape for key, shape in _shapes(Settings).items() if key not in INTERNAL}
SHARED = SHAPES.keys() - SPLITS.keys()
SAMPLING = {
    "thinker": _shapes(Parameters),
    "talker": _shapes(Sampling) | {key: _shapes(Parameters)[key] for key in ("seed", "speed")},
    "ar": {key: shape for key, shape in _shapes(DrawParameters).items() if key not in LENGTHS},
}
SAMPLING["dit"] = SAMPLING["ar"]


class Deploy:
    """It is read in two steps, because what a stage's number means depends on the model."""

    def __init__(self, path: Path, platform: str) -> None:
        self.ignored: dict[str, None] = {}
        self._stages: list[Entry] = []
        self._values: Values = {}
        files = list(_with_bases(path))
        for layer in [*files, *(each for file in files for each in _overlay(file, platform))]:
            self._lay(layer)

    @property
    def settings(self) -> Values:
        joined = {key: _joined(self._values.get(key, {})) for key in ("voice_aliases", "loras")}
        return {key: value for key, value in (self._values | joined).items() if value != ""}

    @property
    def numbered(self) -> bool:
        return any(_stage_id(stage).text().isdecimal() for stage in self._stages)

    def staged(self, chain: Sequence[str]) -> Values:
        """The settings that `stages` makes. A number is a place in `chain`."""
        found: Values = {"stages": {}, "default_sampling_parameters": {}, "default_draw_parameters": {}}
        for stage in self._stages:
            names = {str(at): name for at, name in enumerate(chain)} | {name: name for name in LINE_OF}
            if not (name := names.get((given := _stage_id(stage)).text())):
                raise given.fault(f"expected one of {', '.join(names)}")
            self._lay_stage(name, stage.mapping(), found)
        _follow(found["stages"])
        return found

    def _lay(self, layer: dict[str, Entry]) -> None:
        for key, entry in layer.items():
            if key == "stages":
                self._stages += entry.items()
            elif key == "limits":
                for name, limit in entry.mapping().items():
                    if name not in Limits.__struct_fields__:
                        raise limit.unknown(Limits.__struct_fields__)
                    self._set(self._values, name, limit)
            elif key in SPLITS:
                raise entry.fault("set it for a stage, under stages")
            elif RENAMED.get(key, key) in SHARED:
                self._set(self._values, RENAMED.get(key, key), entry)
            elif key not in ("base_config", "platforms"):
                self._pass_over(key, entry, [*SHARED, "stages", "limits", "base_config", "platforms"])

    def _lay_stage(self, stage: str, entries: dict[str, Entry], found: Values) -> None:
        own = found["stages"].setdefault(stage, {})
        defaults = found["default_sampling_parameters" if LINE_OF[stage] == "model" else "default_draw_parameters"]
        for key, entry in entries.items():
            if key == "parallel_config":
                self._lay_stage(stage, entry.mapping(), found)
            elif key == "default_sampling_params" and stage in SAMPLING:
                self._lay_sampling(defaults, "talker" * (stage == "talker"), entry, SAMPLING[stage])
            elif key == "subtalker_sampling_params" and stage == "talker":
                shapes = {key: shape for key, shape in _shapes(Sampling).items() if key not in LENGTHS}
                self._lay_sampling(defaults, "predictor", entry, shapes)
            elif key == "default_sampling_params":
                self.ignored[f"{key} of the {stage}"] = None
            elif key in PER_STAGE:
                self._set(own, key, entry)
                if stage not in SPLITS.get(key, LINE_OF) and own.get(key, 1) not in (0, 1):
                    raise entry.fault(f"the {stage} cannot be split that way; {', '.join(SPLITS[key])} can")
            elif RENAMED.get(key, key) in DRAWING and stage in LINES["image_model"].stages:
                self._set(found, RENAMED.get(key, key), entry)
            elif key != "stage_id":
                self._pass_over(key, entry, [*PER_STAGE, "default_sampling_params", "subtalker_sampling_params"])

    def _lay_sampling(self, defaults: Values, scope: str, given: Entry, shapes: dict[str, Any]) -> None:
        own, entries = defaults.setdefault(scope, {}) if scope else defaults, given.mapping()
        for key, entry in entries.items():
            if key in shapes:
                (defaults if key in ("seed", "speed") else own)[key] = entry.value(shapes[key])
            elif key in (*IGNORED_IN_SAMPLING, *LENGTHS):
                self.ignored[key] = None
            elif key != "do_sample":
                raise entry.unknown(shapes)
        if "do_sample" in entries and not entries["do_sample"].value(bool):
            own["temperature"] = 0

    def _set(self, values: Values, key: str, entry: Entry) -> None:
        if key in ("voice_aliases", "loras"):
            read = _beside if key == "loras" else Entry.text
            values[key] = values.get(key, {}) | {name: read(each) for name, each in entry.mapping().items()}
        elif entry.empty:
            values.pop(key, None)
        elif key in PATHS:
            values[key] = _beside(entry)
        elif key == "data_dir":
            values[key] = str(entry.file.parent / Path(entry.text()).expanduser())
        elif key in ("devices", "piper_voices"):
            listed = entry.items() if isinstance(entry.node.value, list) else [entry]
            values[key] = ",".join(map(Entry.text if key == "devices" else _beside, listed))
            if key == "devices" and not re.fullmatch(r"[0-9]+( *, *[0-9]+)*", values[key]):
                raise entry.fault('expected the numbers of GPUs, such as "0,1"')
        else:
            values[key] = entry.value(SHAPES[key])

    def _pass_over(self, key: str, entry: Entry, known: list[str]) -> None:
        if not IGNORED.fullmatch(key):
            raise entry.unknown(known)
        self.ignored[key] = None


def _with_bases(path: Path, children: tuple[Path, ...] = ()) -> Iterator[dict[str, Entry]]:
    """The deepest base comes first."""
    own = Entry.read(path).mapping()
    if "base_config" in own and not (entry := own["base_config"]).empty:
        base, seen = path.parent / entry.text(), (*children, path.resolve())
        if base.resolve() in seen or not base.is_file():
            raise entry.fault(f"{base} {'leads back to this file' if base.is_file() else 'is not a file'}")
        yield from _with_bases(base, seen)
    yield own


def _overlay(file: dict[str, Entry], platform: str) -> Iterator[dict[str, Entry]]:
    for name, entry in file["platforms"].mapping().items() if "platforms" in file else ():
        if name not in PLATFORMS:
            raise entry.unknown(PLATFORMS)
        if name == platform:
            yield entry.mapping()


def _stage_id(stage: Entry) -> Entry:
    if "stage_id" not in (entries := stage.mapping()):
        raise stage.fault("a stage needs a stage_id")
    return entries["stage_id"]


def _follow(stages: dict[str, Values]) -> None:
    """vLLM-Omni has the encoder inside the thinker, and the VAE inside the DiT. The codec needs the talker's slots."""
    for follower, leader in (("encoder", "thinker"), ("vae", "dit")):
        led = stages.get(leader, {})
        own = {key: led[key] for key in ("dtype", "load_format", "num_replicas", "devices") if key in led}
        if "devices" in own:
            ranks = Settings(**{key: led[key] for key in SPLITS if key in led}).ranks
            own["devices"] = ",".join(own["devices"].split(",")[::ranks])
        stages[follower] = own | stages.get(follower, {})
    stages.get("code2wav", {}).pop("max_num_seqs", None)
    if "max_num_seqs" in stages.get("talker", {}):
        stages.setdefault("code2wav", {})["max_num_seqs"] = stages["talker"]["max_num_seqs"]


def _beside(entry: Entry) -> str:
    return str(path) if (path := entry.file.parent / entry.text()).exists() else entry.text()


def _joined(pairs: dict[str, str]) -> str:
    return ",".join(f"{name}={value}" for name, value in pairs.items())
