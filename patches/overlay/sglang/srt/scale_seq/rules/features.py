"""The table of features: what each needs, what it excludes, and why.

The server, `scale-seq doctor` and the table in docs/features.md all read it.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from .kv import INT4


@dataclass(frozen=True)
class Launch:
    flags: Any  # sglang's `ServerArgs`, or an object with some of its fields
    on_gpu: bool
    is_quantised: bool = False  # the checkpoint
    has_window: bool = False
    saves_states: bool = False

    def flag(self, name: str, default: Any = None) -> Any:
        return getattr(self.flags, name, default)


@dataclass(frozen=True, eq=False)
class Feature:
    title: str
    name: str  # as a refusal calls it
    is_on: Callable[[Launch], Any]
    # Flags that turn it on, with which the tests soak it beside every feature that it allows.
    # None where a soak's traffic does not apply.
    example: str | None = None
    needs_gpu: bool = False
    needs: Feature | None = None
    excludes: Mapping[str, tuple[Feature, ...]] = field(default_factory=dict)  # by the reason
    gives_way: bool = False

    def obstacles(self, launch: Launch) -> Iterator[str]:
        """Why the launch cannot have this feature. Each goes on from the feature's name."""
        if self.needs_gpu and not launch.on_gpu:
            yield "is not supported on cpu; use a GPU, or launch without it."
        if self.needs and not self.needs.is_on(launch):
            yield f"does nothing alone; add {self.needs.name}."
        for others in self.excludes.values():
            for other in others:
                if other.is_on(launch):
                    yield f"is not supported with {other.name}; launch without one of the two."


def refusals(launch: Launch) -> list[str]:
    return [
        f"{feature.name} {obstacle}"
        for feature in FEATURES
        if feature.is_on(launch) and not feature.gives_way
        for obstacle in feature.obstacles(launch)
    ]


def _flag(title: str, field: str, value: Any = None, off: Any = None, **rules: Any) -> Feature:
    """On when this field of `ServerArgs` is set, and is not `off`. `value` is for the example."""
    flag = "--" + field.replace("_", "-")
    example = None if value is None else f"{flag} {value}".rstrip()
    return Feature(title, flag, lambda launch: (launch.flag(field) or off) != off, example, **rules)


TENSOR_PARALLEL = _flag("tensor parallelism", "tp_size", 2, off=1)
PIPELINE = _flag("pipeline parallelism", "pp_size", 2, off=1)
REPLICAS = _flag("data parallelism", "dp_size", 2, off=1)
TOKENIZER_WORKERS = _flag("several tokenizer workers", "tokenizer_worker_num", off=1)
EMBEDDING = _flag("embeddings", "is_embedding")
MIXED_CHUNKS = _flag("mixed chunks", "enable_mixed_chunk", "")
STREAMING_SESSIONS = _flag("streaming sessions", "enable_streaming_session", "")
LOGIT_PROCESSORS = _flag("custom logit processors", "enable_custom_logit_processor")
WATERMARK = _flag("watermarks", "enable_watermark")
HIDDEN_STATES = Feature(
    "hidden states",
    "--enable-return-hidden-states",
    lambda launch: (
        launch.flag("enable_return_hidden_states") or launch.flag("return_hidden_states_mode")
    ),
    "--enable-return-hidden-states",
)
HOST_CACHE = _flag("the host cache", "enable_hierarchical_cache", "", needs_gpu=True)
FP8_WEIGHTS = Feature(
    "quantising while loading",
    "--quantization",
    lambda launch: launch.flag("quantization") and not launch.is_quantised,
    "--quantization fp8",
    needs_gpu=True,
)
BFLOAT16_KV = Feature(
    "bfloat16 KV",
    "--kv-cache-dtype bfloat16",
    lambda launch: launch.flag("kv_cache_dtype") in ("bf16", "bfloat16"),
    needs_gpu=True,
)
FP8_KV = Feature(
    "FP8 KV",
    "FP8 in --kv-cache-dtype",
    lambda launch: launch.flag("kv_cache_dtype", "").startswith("fp8"),
    "--kv-cache-dtype fp8_e4m3",
    needs_gpu=True,
)
INT4_KV = Feature(
    "4-bit KV",
    "--kv-cache-dtype int4",
    lambda launch: launch.flag("kv_cache_dtype") == INT4,
    "--kv-cache-dtype int4",
    excludes={
        "its calibration needs all the layers": (PIPELINE,),
        "the pool has one format": (FP8_KV,),
    },
)
DETERMINISTIC = _flag("deterministic mode", "enable_deterministic_inference", "", needs_gpu=True)
WINDOW = Feature("sliding windows", "a sliding window", lambda launch: launch.has_window, "")
QUANTISED = Feature(
    "quantised checkpoints",
    "a quantised checkpoint",
    lambda launch: launch.is_quantised,
    "",
    excludes={
        "their kernels' sums may depend on the batch": (DETERMINISTIC,),
        "it is done already": (FP8_WEIGHTS,),
    },
)
DISAGGREGATION = _flag(
    "disaggregation",
    "disaggregation_mode",
    off="null",
    excludes={
        "KV transfer has run only on a CPU, between two single servers": (
            *(REPLICAS, PIPELINE, HOST_CACHE, BFLOAT16_KV, FP8_KV, INT4_KV, EMBEDDING),
        )
    },
)
STORED_PAGES = _flag(
    "stored pages",
    "hicache_storage_backend",
    "file",
    needs=HOST_CACHE,
    excludes={"a stage's KV depends on weights that it cannot see": (PIPELINE,)},
)
LORA = Feature(
    "LoRA",
    "LoRA (--lora-paths, --enable-lora)",
    lambda launch: (
        launch.flag("enable_lora")
        or (launch.flag("enable_lora") is None and launch.flag("lora_paths"))
    ),
    "--enable-lora",
    excludes={
        "each process would have its own list of adapters": (
            *(TOKENIZER_WORKERS, PIPELINE, DISAGGREGATION),
        ),
    },
)
SPECULATION = _flag(
    "speculation",
    "speculative_algorithm",
    "NGRAM",
    excludes={
        "a chain's step gives only tokens and their scores": (HIDDEN_STATES, EMBEDDING),
        "they see one token a step": (LOGIT_PROCESSORS, WATERMARK),
        "the draft needs the whole model and the prompt's states": (PIPELINE, DISAGGREGATION),
    },
)
SAVED_STATES = Feature(
    "saving states",
    "SGLANG_SCALE_SEQ_STATES",
    lambda launch: launch.saves_states,
    excludes={
        "they would be in another process, or lost": (PIPELINE, DISAGGREGATION, HOST_CACHE),
        "a request that embeds has no step in which to save them": (EMBEDDING,),
    },
)
# Its rules also hold for the routes that release memory, check weights or use a checkpoint engine.
MEMORY_SAVER = _flag(
    "the memory saver",
    "enable_memory_saver",
    "",
    excludes={
        "they take no update from tensors": (PIPELINE, QUANTISED),
        "its peers write to the pool": (DISAGGREGATION,),
    },
)

# These change no answer. So one that meets an obstacle is switched off, and not refused.
FLASHINFER = Feature(
    "FlashInfer",
    "--attention-backend flashinfer",
    lambda launch: launch.flag("attention_backend") == "flashinfer",
    "--attention-backend flashinfer",
    needs_gpu=True,
    excludes={
        "our backend for it lacks them": (FP8_KV, INT4_KV, DETERMINISTIC, WINDOW, SPECULATION)
    },
    gives_way=True,
)
WINDOW_POOL = Feature(
    "a pool for the window's KV",
    "freeing the KV that has left the window",
    lambda launch: launch.has_window and not launch.flag("disable_hybrid_swa_memory"),
    excludes={
        "they know only one pool": (SPECULATION, SAVED_STATES, HOST_CACHE, DISAGGREGATION, PIPELINE)
    },
    gives_way=True,
)

FEATURES = tuple(each for each in list(globals().values()) if isinstance(each, Feature))
