"""The config of a Hidden Decoding checkpoint, and what sglang derives from it."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from transformers import AutoConfig, PretrainedConfig, Qwen3Config
from transformers.utils import cached_file

from sglang.srt.scale_seq.errors import Refused
from sglang.srt.scale_seq.hooks import install
from sglang.srt.scale_seq.rules import checkpoint
from sglang.srt.scale_seq.rules.checkpoint import ARCHITECTURE
from sglang.srt.utils import is_cpu

if TYPE_CHECKING:
    from sglang.srt.configs.model_config import ModelConfig


class Qwen3ScaleSeqConfig(Qwen3Config):
    """Qwen3's config plus `scale_seq_times`, the number of extra embedding tables."""

    model_type = "qwen3_scale_seq"


# A tokenizer reads the config too, and would otherwise need --trust-remote-code.
AutoConfig.register(Qwen3ScaleSeqConfig.model_type, Qwen3ScaleSeqConfig, exist_ok=True)


def is_scale_seq(config: PretrainedConfig) -> bool:
    return ARCHITECTURE in (getattr(config, "architectures", None) or ())


def num_streams(config: PretrainedConfig) -> int:
    """The rows that one token becomes: 1 for every other model."""
    return int(config.scale_seq_times) + 1 if is_scale_seq(config) else 1


def labels_of(config: PretrainedConfig) -> list[str]:
    """A classifier's. Empty for a model that generates."""
    return getattr(config, "labels", None) or []


@contextmanager
def stopping_the_start() -> Iterator[None]:
    """A broken rule ends the launch with one line."""
    try:
        yield
    except checkpoint.BadCheckpoint as error:
        raise Refused(f"{error}.") from None


def reads_scale_seq(get_config: Callable[..., PretrainedConfig]) -> Callable[..., PretrainedConfig]:
    """Wraps sglang's `get_config`, which still reads every other model."""

    @functools.wraps(get_config)
    def read(
        model: str,
        trust_remote_code: bool,
        revision: str | None = None,
        model_override_args: dict[str, Any] | None = None,
        *args: Any,
        **kwargs: Any,
    ) -> PretrainedConfig:
        file_name = kwargs.get("_configuration_file", checkpoint.CONFIG_FILE)
        with stopping_the_start(), checkpoint.naming(str(model)):
            config = read_ours(model, revision, file_name, model_override_args or {})
        if config is not None:
            return config
        return get_config(model, trust_remote_code, revision, model_override_args, *args, **kwargs)

    return read


def read_ours(
    model: str, revision: str | None, file_name: str, overrides: dict[str, Any]
) -> PretrainedConfig | None:
    """None for any other model."""
    file = _locate(str(model), revision, file_name)
    if file is None or not _speaks_of_scale_seq(file, overrides):
        return None
    stored = checkpoint.read_config_file(file)
    if not checkpoint.describes_scale_seq({**stored, **overrides}):
        return None
    fields = checkpoint.check_config(checkpoint.with_overrides(stored, overrides)).as_fields()
    checkpoint.check_side_files(file.parent)
    is_plain_type = fields.pop("model_type") == Qwen3Config.model_type
    config = (Qwen3Config if is_plain_type else Qwen3ScaleSeqConfig)(**fields)
    config.name_or_path, config.file_name = model, file_name
    return config


def _locate(model: str, revision: str | None, file_name: str) -> Path | None:
    if model.endswith(".json") and Path(model).is_file():
        return Path(model)
    try:
        found = cached_file(model, file_name, revision=revision)
    except (OSError, ValueError):  # sglang knows other kinds of model, and reports a missing one
        return None
    return Path(found) if found else None


def _speaks_of_scale_seq(file: Path, overrides: dict[str, Any]) -> bool:
    """Even if it cannot be parsed. Another model's faults are not for our rules to judge."""
    text = file.read_bytes().replace(b"\0", b"") + repr(overrides).encode()
    return b"scale_seq" in text or ARCHITECTURE.encode() in text


def adopt(model_config: ModelConfig, requested_dtype: str) -> None:
    """Install the hooks, and set `is_scale_seq` and `rows_per_token`."""
    config = model_config.hf_config
    model_config.rows_per_token = num_streams(config)
    model_config.is_scale_seq = is_scale_seq(config)
    if not model_config.is_scale_seq:
        return
    install.install()
    _declare_window(model_config)
    if labels_of(config):
        model_config.is_generation = False
    # The width of one token between pipeline stages.
    model_config.hc_hidden_size = model_config.rows_per_token * config.hidden_size
    if quantisation := checkpoint.quantisation_of(config):
        model_config.quantization = quantisation.method
    if requested_dtype == "auto":  # the dtype on disk must not change the model
        model_config.dtype = torch.float32 if is_cpu() else torch.bfloat16


def _declare_window(model_config: ModelConfig) -> None:
    """Set `row_window`. sglang learns of it in tokens, and only if it is to free KV."""
    num_layers = model_config.num_hidden_layers
    window = checkpoint.read_window(model_config.hf_config.to_dict(), num_layers)
    model_config.row_window = window
    if window is None:
        return
    reach = window.reach(model_config.rows_per_token)
    frees = reach < model_config.context_len and not model_config.disable_hybrid_swa_memory
    full_layers = [index for index in range(num_layers) if index not in window.layers]
    model_config.is_hybrid_swa = frees
    model_config.sliding_window_size = reach if frees else None
    model_config.swa_attention_layer_ids = list(window.layers) if frees else None
    model_config.full_attention_layer_ids = full_layers if frees else None
    model_config.is_layer_types_hybrid_swa = False  # the window is the backend's, not a layer's
    model_config.is_deepseek_v4_arch = model_config.is_compressed_kv_arch = False


def leave_unpadded(proceed: Callable[[], ModelConfig], model_config: ModelConfig) -> ModelConfig:
    """CPU ranks then share KV heads as they do on a GPU, so the CPU tests cover that path."""
    return model_config
