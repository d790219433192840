"""vLLM-Omni's keys that are taken in a deploy file, and not acted on."""

import re
from typing import Any, NamedTuple


class Unapplied(NamedTuple):
    """A key that would change what the server does."""

    instead: str
    neutral: tuple[Any, ...] = ()  # values that ask for nothing, as an empty one does


# These mean nothing here: they tune its engine, or join its stages.
IGNORED = re.compile(
    r"async_chunk|async_scheduling|(\w+_)?connectors|edges|gpu_memory_utilization|kv_cache_memory_bytes"
    r"|trust_remote_code|compilation_config|enable_chunked_prefill|\w+_backend|attention_config|model_runner"
    r"|mm_processor_cache_gb|skip_mm_profiling|disable_\w+|profiler_config|worker_cls|scheduler_cls"
    r"|is_comprehension|final_output(_type)?|session_mode|enable_flashinfer_autotune|max_cudagraph_capture_size"
    r"|kv_transfer_config|omni_kv_config|diffusion_kv_(mode|max_rows_per_request)|enable_cache_dit_summary"
    r"|hsdp_(shard|replicate)_size"
)
IGNORED_IN_SAMPLING = ("detokenize", "output_kind", "skip_special_tokens", "include_stop_str_in_output")

_BY_SEQUENCE = Unapplied("only ulysses_degree divides a sequence", (1,))
UNAPPLIED = {
    "hf_overrides": Unapplied("the checkpoint's own config is used"),
    "env": Unapplied("every stage has the server's environment"),
    "limit_mm_per_prompt": Unapplied("max_media_files limits a request's files, of all kinds together"),
    "duplex_session": Unapplied("realtime sessions keep the gateway's limits"),
    "silence_ban_frames": Unapplied("trim_silence cuts the silence before the speech, unless min_tokens is set", (0,)),
    "forced_aligner": Unapplied("speech has no word timestamps"),
    "enable_sleep_mode": Unapplied("the weights stay loaded", (False,)),
    "lora_path": Unapplied("list adapters under loras, for a request to name"),
    "cache_config": Unapplied("cache_backend runs with cache-dit's defaults"),
    "vae_use_slicing": Unapplied("vae_use_tiling saves the VAE's memory", (False,)),
    "enable_layerwise_offload": Unapplied("enable_cpu_offload works layer by layer", (False,)),
    "use_hsdp": Unapplied("a DiT's weights are not sharded that way", (False,)),
    "data_parallel_size": Unapplied("num_replicas makes copies of a stage", (1,)),
    "pipeline_parallel_size": Unapplied("every rank has a part in every layer", (1,)),
    "vae_patch_parallel_size": Unapplied("the VAE runs on one device", (1,)),
    "text_encoder_tp_size": Unapplied("the text encoder runs on one device", (1,)),
    **dict.fromkeys(("sequence_parallel_size", "ring_degree", "allgather_degree"), _BY_SEQUENCE),
}
UNAPPLIED_IN_SAMPLING = {
    "stop_token_ids": Unapplied("the model ends where it does by itself"),
    "extra_args": Unapplied("give a parameter by its own name, beside the others"),
    **dict.fromkeys(("max_tokens", "min_tokens", "ignore_eos"), Unapplied("this stage takes no default length")),
}

# Values of `pipeline` that leave some of a model's stages out.
DIT_ALONE = "hunyuan_image3_dit"
PARTIAL_PIPELINES = {
    "qwen3_omni_moe_thinker_only": "the talker and the codec are loaded too, if the checkpoint has them",
    "hunyuan_image3_ar": "the dit is loaded too, on the same devices, and every request makes a picture",
    DIT_ALONE: "the ar is loaded too, on the same devices, though it writes nothing unless a request asks",
}
