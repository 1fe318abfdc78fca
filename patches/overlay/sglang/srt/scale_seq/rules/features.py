"""The table of features: what each needs, what it excludes, and why.

The server, `scale-seq doctor` and the table in docs/features.md all read it.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from packaging.specifiers import SpecifierSet

_FULLY_TESTED = ("<0.5.18", ">=1.0.1")
_FULLY_TESTED_IN_WORDS = "0.5.17 or 1.0.1"
_UNTESTED = "no test runs them together"


@dataclass(frozen=True)
class Launch:
    flags: Any  # sglang's `ServerArgs`, or an object with some of its fields
    release: str | None  # None where it is not known
    on_gpu: bool
    is_quantised: bool = False  # the checkpoint
    has_window: bool = False

    def flag(self, name: str, default: Any = None) -> Any:
        return getattr(self.flags, name, default)


@dataclass(frozen=True, eq=False)
class Feature:
    title: str
    name: str  # as a refusal calls it
    is_on: Callable[[Launch], Any]
    releases: tuple[str, ...] = ("",)  # ranges, as pip writes them
    needs_gpu: bool = False
    needs: Feature | None = None
    excludes: Mapping[str, tuple[Feature, ...]] = field(default_factory=dict)  # by the reason
    instead: str = "launch without it"

    @property
    def releases_in_words(self) -> str | None:
        """None if every release has it."""
        return _FULLY_TESTED_IN_WORDS if self.releases == _FULLY_TESTED else None

    def is_in(self, release: str) -> bool:
        return any(SpecifierSet(each).contains(release, prereleases=True) for each in self.releases)

    def obstacles(self, launch: Launch) -> Iterator[str]:
        """Why the launch cannot have this feature. Each goes on from the feature's name."""
        if launch.release and not self.is_in(launch.release):
            way_out = f"use {self.releases_in_words}, or {self.instead}"
            yield f"is not supported on sglang {launch.release}; {way_out}."
        if self.needs_gpu and not launch.on_gpu:
            yield f"is not supported on cpu; use a GPU, or {self.instead}."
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
        if feature.is_on(launch)
        for obstacle in feature.obstacles(launch)
    ]


def _flag(title: str, field: str, off: Any = None, **rules: Any) -> Feature:
    """A feature that is on when this field of `ServerArgs` is set, and is not `off`."""
    flag = "--" + field.replace("_", "-")
    return Feature(title, flag, lambda launch: (launch.flag(field) or off) != off, **rules)


PIPELINE = _flag("pipeline parallelism", "pp_size", 1)
REPLICAS = _flag("data parallelism", "dp_size", 1)
TOKENIZER_WORKERS = _flag("several tokenizer workers", "tokenizer_worker_num", 1)
EMBEDDING = _flag("embeddings", "is_embedding")
MIXED_CHUNKS = _flag("mixed chunks", "enable_mixed_chunk")
STREAMING_SESSIONS = _flag("streaming sessions", "enable_streaming_session")
LOGIT_PROCESSORS = _flag("custom logit processors", "enable_custom_logit_processor")
WATERMARK = _flag("watermarks", "enable_watermark")
OVERLAPPED_LOADING = _flag("overlapped adapter loading", "enable_lora_overlap_loading")
HIDDEN_STATES = Feature(
    "hidden states",
    "--enable-return-hidden-states",
    lambda launch: (
        launch.flag("enable_return_hidden_states") or launch.flag("return_hidden_states_mode")
    ),
)
FLASHINFER = Feature(
    "FlashInfer",
    "--attention-backend flashinfer",
    lambda launch: launch.flag("attention_backend") == "flashinfer",
)
_NOT_IN_BACKEND = {"our FlashInfer backend lacks it": (FLASHINFER,)}

HOST_CACHE = _flag("the host cache", "enable_hierarchical_cache", needs_gpu=True)
FP8_WEIGHTS = _flag("quantising while loading", "quantization", needs_gpu=True)
KV_DTYPE = _flag("another KV dtype", "kv_cache_dtype", "auto", needs_gpu=True)
FP8_KV = Feature(
    "FP8 KV",
    "FP8 in --kv-cache-dtype",
    lambda launch: launch.flag("kv_cache_dtype", "").startswith("fp8"),
    needs_gpu=True,
    excludes=_NOT_IN_BACKEND,
)
DETERMINISTIC = _flag(
    "deterministic mode", "enable_deterministic_inference", needs_gpu=True, excludes=_NOT_IN_BACKEND
)
WINDOW = Feature(
    "sliding windows",
    "a sliding window",
    lambda launch: launch.has_window,
    excludes=_NOT_IN_BACKEND,
)
QUANTISED = Feature(
    "quantised checkpoints",
    "a quantised checkpoint",
    lambda launch: launch.is_quantised,
    _FULLY_TESTED,
    excludes={"their kernels' sums may depend on the batch": (DETERMINISTIC,)},
    instead="serve the plain one",
)
DISAGGREGATION = _flag(
    "disaggregation",
    "disaggregation_mode",
    "null",
    excludes={_UNTESTED: (REPLICAS, PIPELINE, HOST_CACHE, KV_DTYPE, EMBEDDING)},
)
STORED_PAGES = _flag(
    "stored pages",
    "hicache_storage_backend",
    releases=_FULLY_TESTED,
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
    _FULLY_TESTED,
    excludes={
        "each worker would have its own list of adapters": (TOKENIZER_WORKERS,),
        "it needs sglang's own LoRA manager": (OVERLAPPED_LOADING,),
        _UNTESTED: (PIPELINE, REPLICAS, DISAGGREGATION),
    },
    instead="merge the adapter into the checkpoint",
)
SPECULATION = _flag(
    "speculation",
    "speculative_algorithm",
    releases=_FULLY_TESTED,
    excludes={
        **_NOT_IN_BACKEND,
        "our decode step for chains lacks it": (
            *(LORA, MIXED_CHUNKS, HIDDEN_STATES, EMBEDDING, LOGIT_PROCESSORS, WATERMARK),
            *(PIPELINE, DISAGGREGATION),
        ),
        _UNTESTED: (REPLICAS, HOST_CACHE, STREAMING_SESSIONS, DETERMINISTIC),
    },
)
# Its rules also hold for the routes that release memory, check weights or use a checkpoint engine.
MEMORY_SAVER = _flag(
    "the memory saver",
    "enable_memory_saver",
    releases=_FULLY_TESTED,
    excludes={
        "they take no update from tensors": (PIPELINE, FP8_WEIGHTS, QUANTISED),
        _UNTESTED: (REPLICAS, DISAGGREGATION, HOST_CACHE, SPECULATION),
    },
)

FEATURES = (
    *(SPECULATION, LORA, MEMORY_SAVER, QUANTISED, FP8_WEIGHTS, KV_DTYPE, FP8_KV, HOST_CACHE),
    *(STORED_PAGES, DETERMINISTIC, DISAGGREGATION, WINDOW),
)

# It changes no answer. So where it meets an obstacle it is switched off, and not refused.
WINDOW_POOL = Feature(
    "a pool for the window's KV",
    "freeing the KV that has left the window",
    lambda launch: launch.has_window and not launch.flag("disable_hybrid_swa_memory"),
    _FULLY_TESTED,
    excludes={"they know only one pool": (SPECULATION, HOST_CACHE, DISAGGREGATION, PIPELINE)},
)
