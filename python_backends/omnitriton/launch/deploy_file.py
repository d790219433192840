"""The deploy file, as settings. Its keys are vLLM-Omni's where the meaning is the same."""

import logging
import re
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import msgspec

from omnitriton.launch import foreign_keys
from omnitriton.launch.foreign_keys import Unapplied
from omnitriton.launch.yaml_nodes import Entry
from omnitriton.protocol.parameters import DiffusionParameters, Parameters, Sampling
from omnitriton.protocol.settings import PER_STAGE, QUANTISED_STAGES, SPLITS, STAGED, Limits, Settings
from omnitriton.protocol.topology import IMAGE_CHAIN, SETTING_OF

logger = logging.getLogger(__name__)

Values = dict[str, Any]

PLATFORMS = ("cuda", "cpu", "rocm", "npu", "xpu", "musa")
# A folder among these is found from the file's own folder.
PATHS = ("model", "speech_model", "image_model", "transcriber", "audio_tokenizer", "adapter", "speech_adapter")
INTERNAL = ("stages", "replica", "chains", "default_sampling_parameters", "default_draw_parameters")
DIFFUSION_KEYS = ("vae_use_tiling", "enable_cpu_offload", "dit_quantization", "cache_backend")
RENAMED = {"quantization": "dit_quantization"}
LENGTHS = ("max_tokens", "min_tokens", "ignore_eos")
DRAW_DEFAULTS = ("boundary_ratio", "flow_shift")  # which vLLM-Omni also takes outside default_sampling_params


def _shapes(struct: type[msgspec.Struct]) -> dict[str, Any]:
    return {field.name: field.type for field in msgspec.structs.fields(struct)}


SHAPES = {key: shape for key, shape in _shapes(Settings).items() if key not in INTERNAL}
SHARED = SHAPES.keys() - STAGED
SAMPLING = {
    "thinker": _shapes(Parameters),
    "talker": _shapes(Sampling) | {key: _shapes(Parameters)[key] for key in ("seed", "speed")},
    "ar": {key: shape for key, shape in _shapes(DiffusionParameters).items() if key not in LENGTHS},
}
SAMPLING["dit"] = SAMPLING["ar"]


class Deploy:
    """Owns a deploy file's values, merged with its bases', on the thread that launches. It is read in two steps,
    because what a stage's number means depends on the model.

    Of vLLM-Omni's keys, those that mean nothing here are gathered in `ignored`. One that would have changed what the
    server does gets a warning of its own.
    """

    def __init__(self, path: Path, platform: str) -> None:
        self.ignored: dict[str, None] = {}
        self._stages: list[Entry] = []
        self._values: Values = {}
        self._pipeline: Entry | None = None
        files = list(_with_bases(path))
        for layer in [*files, *(each for file in files for each in _overlay(file, platform))]:
            self._merge(layer)
        if self._pipeline and (instead := foreign_keys.PARTIAL_PIPELINES.get(self._pipeline.text())):
            self._report(self._pipeline, Unapplied(instead))
        elif self._pipeline:
            self.ignored["pipeline"] = None

    @property
    def settings(self) -> Values:
        joined = {key: _joined(self._values.get(key, {})) for key in ("voice_aliases", "loras")}
        return {key: value for key, value in (self._values | joined).items() if value != ""}

    @property
    def numbered(self) -> bool:
        return any(_stage_id(stage).text().isdecimal() for stage in self._stages)

    def staged(self, chain: Sequence[str]) -> Values:
        """The settings that `stages` makes. A number is a place in `chain`.

        But vLLM-Omni runs most image and video models as one stage, so a 0 with no other number is all of such a model.
        """
        found: Values = {"stages": {}, "default_sampling_parameters": {}, "default_draw_parameters": {}}
        if self._pipeline and self._pipeline.text() == foreign_keys.DIT_ALONE:
            found["default_draw_parameters"]["bot_task"] = "image"
        stages = self._stages
        numbered = [stage for stage in stages if _stage_id(stage).text().isdecimal()]
        if tuple(chain) == IMAGE_CHAIN.stages and {_stage_id(stage).text() for stage in numbered} == {"0"}:
            for stage in numbered:
                self._merge_stage("dit", stage.mapping(), found)
            found["stages"]["ar"] = _ar_beside(found["stages"]["dit"])
            stages = [stage for stage in stages if stage not in numbered]
        names = {str(at): name for at, name in enumerate(chain)} | {name: name for name in SETTING_OF}
        for stage in stages:
            given = _stage_id(stage)
            if not (name := names.get(given.text())):
                raise given.fault(f"expected one of {', '.join(names)}")
            self._merge_stage(name, stage.mapping(), found)
        _follow(found["stages"])
        return found

    def _merge(self, layer: dict[str, Entry]) -> None:
        for key, entry in layer.items():
            if key == "stages":
                self._stages += entry.items()
            elif key == "pipeline":
                self._pipeline = entry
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
                self._ignore(key, entry, [*SHARED, "stages", "limits", "base_config", "platforms"])

    def _merge_stage(self, stage: str, entries: dict[str, Entry], found: Values) -> None:
        own = found["stages"].setdefault(stage, {})
        defaults = found["default_sampling_parameters" if SETTING_OF[stage] == "model" else "default_draw_parameters"]
        for key, entry in entries.items():
            if key == "parallel_config":
                self._merge_stage(stage, entry.mapping(), found)
            elif key == "default_sampling_params" and stage in SAMPLING:
                self._merge_sampling(defaults, "talker" * (stage == "talker"), entry, SAMPLING[stage])
            elif key == "subtalker_sampling_params" and stage == "talker":
                shapes = {key: shape for key, shape in _shapes(Sampling).items() if key not in LENGTHS}
                self._merge_sampling(defaults, "predictor", entry, shapes)
            elif key == "default_sampling_params":
                self.ignored[f"{key} of the {stage}"] = None
            elif RENAMED.get(key, key) in DIFFUSION_KEYS and stage in IMAGE_CHAIN.stages:
                self._set(found, RENAMED.get(key, key), entry)
            elif key in PER_STAGE:
                self._set(own, key, entry)
                if stage not in SPLITS.get(key, SETTING_OF) and own.get(key, 1) not in (0, 1):
                    raise entry.fault(f"the {stage} cannot be split that way; {', '.join(SPLITS[key])} can")
                if key == "quantization" and own.get(key, "none") != "none" and stage not in QUANTISED_STAGES:
                    raise entry.fault(f"the {stage} takes none; the thinker, the talker and a DiT do")
            elif key in DRAW_DEFAULTS and stage in IMAGE_CHAIN.stages:
                defaults[key] = entry.value(SAMPLING["dit"][key])
            elif key != "stage_id":
                self._ignore(key, entry, [*PER_STAGE, "default_sampling_params", "subtalker_sampling_params"])

    def _merge_sampling(self, defaults: Values, scope: str, given: Entry, shapes: dict[str, Any]) -> None:
        own = defaults.setdefault(scope, {}) if scope else defaults
        entries = given.mapping()
        for key, entry in entries.items():
            if key in shapes:
                (defaults if key in ("seed", "speed") else own)[key] = entry.value(shapes[key])
            elif key in foreign_keys.IGNORED_IN_SAMPLING:
                self.ignored[key] = None
            elif key in foreign_keys.UNAPPLIED_IN_SAMPLING:
                self._report(entry, foreign_keys.UNAPPLIED_IN_SAMPLING[key])
            elif key != "do_sample":
                raise entry.unknown(shapes)
        if "do_sample" in entries and not entries["do_sample"].value(bool):
            own["temperature"] = 0

    def _set(self, values: Values, key: str, entry: Entry) -> None:
        if key in ("voice_aliases", "loras"):
            read = _beside if key == "loras" else Entry.text
            values[key] = values.get(key, {}) | _pairs(entry, read)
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

    def _ignore(self, key: str, entry: Entry, known: list[str]) -> None:
        if key in foreign_keys.UNAPPLIED:
            self._report(entry, foreign_keys.UNAPPLIED[key])
        elif foreign_keys.IGNORED.fullmatch(key):
            self.ignored[key] = None
        else:
            raise entry.unknown(known)

    def _report(self, entry: Entry, key: Unapplied) -> None:
        if not entry.empty and entry.value(Any) not in key.neutral:
            logger.warning("%s", entry.fault(f"not applied; {key.instead}"))


def _with_bases(path: Path, children: tuple[Path, ...] = ()) -> Iterator[dict[str, Entry]]:
    """The deepest base comes first."""
    own = Entry.read(path).mapping()
    if "base_config" in own and not (entry := own["base_config"]).empty:
        base = path.parent / entry.text()
        seen = (*children, path.resolve())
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


def _ar_beside(dit: Values) -> Values:
    """The same settings, but for the ways in which only a DiT is split."""
    dit_splits = {key: dit[key] for key, stages in SPLITS.items() if key in dit and "ar" not in stages}
    own = {key: value for key, value in dit.items() if key not in dit_splits}
    if "devices" in own:
        own["devices"] = _first_of_each(own["devices"], Settings(**dit_splits).ranks)
    return own


def _first_of_each(devices: str, ranks: int) -> str:
    return ",".join(devices.split(",")[::ranks])


def _follow(stages: dict[str, Values]) -> None:
    """vLLM-Omni has the encoder inside the thinker, and the VAE inside the DiT. The codec needs the talker's slots."""
    for follower, leader in (("encoder", "thinker"), ("vae", "dit")):
        led = stages.get(leader, {})
        own = {key: led[key] for key in ("dtype", "load_format", "num_replicas", "devices") if key in led}
        if "devices" in own:
            ranks = Settings(**{key: led[key] for key in SPLITS if key in led}).ranks
            own["devices"] = _first_of_each(own["devices"], ranks)
        stages[follower] = own | stages.get(follower, {})
    stages.get("code2wav", {}).pop("max_num_seqs", None)
    if "max_num_seqs" in stages.get("talker", {}):
        stages.setdefault("code2wav", {})["max_num_seqs"] = stages["talker"]["max_num_seqs"]


def _beside(entry: Entry) -> str:
    path = entry.file.parent / entry.text()
    return str(path) if path.exists() else entry.text()


def _pairs(entry: Entry, read: Callable[[Entry], str]) -> dict[str, str]:
    """They must survive `_joined`."""
    pairs = {}
    for name, each in entry.mapping().items():
        if not name.strip() or not each.text().strip():
            raise each.fault("expected a name and a value, and one is empty")
        pairs[name] = read(each)
        if "=" in name or "," in name + pairs[name]:
            raise each.fault("neither may have a comma in it, nor the name an equals sign")
    return pairs


def _joined(pairs: dict[str, str]) -> str:
    return ",".join(f"{name}={value}" for name, value in pairs.items())
