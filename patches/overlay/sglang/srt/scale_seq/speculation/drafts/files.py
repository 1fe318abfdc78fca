"""A draft model's checkpoint, and whether it fits the target."""

from __future__ import annotations

import pickle
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from huggingface_hub import snapshot_download
from huggingface_hub.errors import StrictDataclassError
from safetensors import SafetensorError
from safetensors.torch import load_file
from transformers import AutoConfig, PretrainedConfig

from sglang.srt.scale_seq.config import num_streams, read_ours
from sglang.srt.scale_seq.errors import Refused
from sglang.srt.scale_seq.rules.checkpoint import CONFIG_FILE, BadCheckpoint, read_json
from sglang.srt.scale_seq.rules.checkpoint import tensors as checkpoint
from sglang.srt.scale_seq.speculation.drafts.eagle3 import formats

if TYPE_CHECKING:
    from sglang.srt.server_args import ServerArgs

_PLAIN_QWEN3 = "Qwen3ForCausalLM"


class DraftFiles:
    way_out = (
        "give --speculative-draft-model-path a draft that fits, "
        "or use --speculative-algorithm NGRAM"
    )

    def __init__(
        self,
        algorithm: str,
        path: str,
        target: Any,  # its config
        revision: str | None = None,
        is_dummy: bool = False,
    ) -> None:
        self.algorithm, self.path, self.target, self.is_dummy = algorithm, path, target, is_dummy
        self.eagle: formats.Layout | None = None
        self.folder = Path(path)
        try:
            if not self.folder.is_dir():
                wanted = [CONFIG_FILE, "*.safetensors", "pytorch_model*.bin"]
                self.folder = Path(
                    snapshot_download(path, revision=revision, allow_patterns=wanted)
                )
            self.config: Any = self._read_config()
        except Refused:
            raise
        except (OSError, ValueError, TypeError, StrictDataclassError, BadCheckpoint) as error:
            raise self._misfit(f"cannot be read ({' '.join(str(error).split())})") from None

    @classmethod
    def of(cls, args: ServerArgs, target: PretrainedConfig) -> DraftFiles:
        algorithm, path = args.speculative_algorithm.upper(), args.speculative_draft_model_path
        if not path:
            raise Refused(f"{algorithm} needs a draft; add --speculative-draft-model-path.")
        is_dummy = (args.speculative_draft_load_format or args.load_format) == "dummy"
        return cls(algorithm, path, target, args.speculative_draft_model_revision, is_dummy)

    def _read_config(self) -> PretrainedConfig:
        fields = read_json(self.folder / CONFIG_FILE)
        kind = fields.get("speculators_model_type") or fields.get("architectures")
        if self.algorithm == "EAGLE3":
            if not formats.is_eagle3(fields):
                raise self._misfit(f"is {kind}, and EAGLE3 takes a {formats.ARCHITECTURE}")
            self.eagle = formats.Layout.read(fields, self.target.num_hidden_layers)
            return self.eagle.layer
        if ours := read_ours(str(self.folder), None, CONFIG_FILE, {}):
            if num_streams(ours) > 1 or ours.stored_quantization:
                raise self._misfit("has several streams or is quantised")
            return ours
        if kind != [_PLAIN_QWEN3]:
            raise self._misfit(f"is {kind}, and STANDALONE takes a {_PLAIN_QWEN3}")
        return AutoConfig.from_pretrained(self.folder, trust_remote_code=False)

    def heads(self, tp_size: int) -> tuple[int, int]:
        """A rank's query and KV heads. EAGLE3's one layer is whole on every rank."""
        ranks = 1 if self.eagle else tp_size
        config = self.config
        return config.num_attention_heads // ranks, max(config.num_key_value_heads // ranks, 1)

    def slot_values(self, tp_size: int) -> int:
        """The numbers that a rank keeps for each token of the pool."""
        config = self.config
        kv = 2 * config.num_hidden_layers * self.heads(tp_size)[1] * config.head_dim
        return int(kv + (len(self.eagle.tapped_layers) * config.hidden_size if self.eagle else 0))

    def shapes(self) -> dict[str, tuple[int, ...]]:
        return self.eagle.shapes() if self.eagle else checkpoint.tensor_shapes(self.config)

    def tensors(self) -> dict[str, torch.Tensor]:
        """Mapped from the files, and not yet read."""
        if self.is_dummy:
            return {name: _dummy(name, shape) for name, shape in self.shapes().items()}
        tensors: dict[str, torch.Tensor] = {}
        try:
            for file in self.folder.glob("*.safetensors"):
                tensors |= load_file(file)
            for file in () if tensors else self.folder.glob("pytorch_model*.bin"):
                tensors |= torch.load(file, map_location="cpu", weights_only=True, mmap=True)
        except (SafetensorError, OSError, RuntimeError, pickle.UnpicklingError) as error:
            raise self._misfit(f"has a damaged file ({error})") from None
        tensors = {name: each for name, each in tensors.items() if not checkpoint.is_derived(name)}
        return self.eagle.from_stored(tensors) if self.eagle else tensors

    def check(self, tp_size: int, device: str) -> None:
        config, target = self.config, self.target
        needed = {"vocab_size": target.vocab_size, "quantization_config": None}
        if self.eagle:
            needed["hidden_size"] = target.hidden_size
        if device != "cpu" and config.head_dim != 128:
            needed["head_dim"] = target.head_dim
        for name, value in needed.items():
            if (found := getattr(config, name, None) or None) != value:
                raise self._misfit(f"has {name} {found}, and this model needs {value}")
        if self.eagle and (fault := self.eagle.unsupported()):
            raise self._misfit(fault)
        depth = target.num_hidden_layers
        if self.eagle and not set(self.eagle.tapped_layers) <= set(range(depth + 1)):
            raise self._misfit(
                f"reads the inputs of layers {self.eagle.tapped_layers}, and this model has "
                f"{depth} layers"
            )
        if not self.eagle and not _splits(config, tp_size):
            raise self._misfit(f"has heads or an MLP that --tp-size {tp_size} does not divide")
        if not self.is_dummy:
            self._check_tensors()

    def _check_tensors(self) -> None:
        shapes, tensors = self.shapes(), self.tensors()
        if not self.eagle and self.config.tie_word_embeddings:
            del shapes[checkpoint.HEAD]
            tensors.pop(checkpoint.HEAD, None)
        for name in shapes | tensors:
            if name not in tensors:
                raise self._misfit(f"lacks {name}")
            if tuple(tensors[name].shape) != shapes.get(name):
                raise self._misfit(
                    f"has {name} of shape {list(tensors[name].shape)}, "
                    "which its config.json does not call for"
                )
        if self.eagle:
            ids = tensors["d2t"] + torch.arange(len(tensors["d2t"]))
            if not 0 <= ids.min() <= ids.max() < self.target.vocab_size:
                raise self._misfit("has a d2t that points outside the vocabulary")

    def _misfit(self, fault: str) -> Refused:
        return Refused(f"the draft {self.path} {fault}; {self.way_out}.")


def _splits(config: PretrainedConfig, tp_size: int) -> bool:
    fewer, more = sorted((config.num_key_value_heads, tp_size))
    split = (config.num_attention_heads, config.intermediate_size)
    return not (more % fewer or any(size % tp_size for size in split))


def _dummy(name: str, shape: tuple[int, ...]) -> torch.Tensor:
    """For timing. One row stands for all, so that it takes no memory on the host."""
    if name == "d2t":
        return torch.zeros(shape, dtype=torch.long)
    return torch.linspace(-1e-3, 1e-3, shape[-1], device="cpu").expand(shape)
