"""A draft model's checkpoint, and whether it fits the target."""

from __future__ import annotations

import pickle
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from huggingface_hub import snapshot_download
from safetensors import SafetensorError
from safetensors.torch import load_file
from transformers import AutoConfig, PretrainedConfig

from sglang.srt.scale_seq.config import is_scale_seq, num_streams, read_ours
from sglang.srt.scale_seq.errors import Refused
from sglang.srt.scale_seq.rules.checkpoint import tensors as checkpoint

if TYPE_CHECKING:
    from sglang.srt.server_args import ServerArgs

_ARCHITECTURES = {"STANDALONE": "Qwen3ForCausalLM", "EAGLE3": "LlamaForCausalLMEagle3"}
_EAGLE_VARIANTS = ("norm_before_residual", "norm_before_fc", "norm_output")
# The tables are the target's, and d2t says all that t2d does.
_EAGLE_UNREAD = ("embed_tokens.weight", "t2d")


class DraftFiles:
    def __init__(self, args: ServerArgs, target: PretrainedConfig) -> None:
        self.algorithm, self.target = args.speculative_algorithm.upper(), target
        self.is_eagle = self.algorithm == "EAGLE3"
        self.is_dummy = (args.speculative_draft_load_format or args.load_format) == "dummy"
        self.path = args.speculative_draft_model_path
        if not self.path:
            raise Refused(f"{self.algorithm} needs a draft; add --speculative-draft-model-path.")
        try:
            self.folder = Path(self.path)
            if not self.folder.is_dir():
                revision = args.speculative_draft_model_revision
                wanted = ["config.json", "*.safetensors", "pytorch_model*.bin"]
                self.folder = Path(
                    snapshot_download(self.path, revision=revision, allow_patterns=wanted)
                )
            ours = read_ours(str(self.folder), None, "config.json", {})
            self.config: Any = ours or AutoConfig.from_pretrained(
                self.folder, trust_remote_code=False
            )
        except (OSError, ValueError) as error:
            raise self._misfit(f"cannot be read ({error})") from None

    @property
    def tapped_layers(self) -> list[int]:
        """The target's layers whose inputs EAGLE3 reads."""
        named = (getattr(self.config, "eagle_config", None) or {}).get(
            "eagle_aux_hidden_state_layer_ids"
        )
        depth = self.target.num_hidden_layers
        return [index + 1 for index in named] if named else [2, depth // 2, depth - 3]

    def heads(self, tp_size: int) -> tuple[int, int]:
        """A rank's query and KV heads. EAGLE3's one layer is whole on every rank."""
        ranks = 1 if self.is_eagle else tp_size
        config = self.config
        return config.num_attention_heads // ranks, max(config.num_key_value_heads // ranks, 1)

    def slot_values(self, tp_size: int) -> int:
        """The numbers that a rank keeps for each token of the pool."""
        config = self.config
        kv = 2 * config.num_hidden_layers * self.heads(tp_size)[1] * config.head_dim
        return int(kv + (len(self.tapped_layers) * config.hidden_size if self.is_eagle else 0))

    def shapes(self) -> dict[str, tuple[int, ...]]:
        config = self.config
        if not self.is_eagle:
            return checkpoint.tensor_shapes(config)
        hidden, mlp = config.hidden_size, config.intermediate_size
        q_width, kv_width = (heads * config.head_dim for heads in self.heads(1))
        vocab_size = getattr(config, "draft_vocab_size", None) or config.vocab_size
        return {
            "fc.weight": (hidden, len(self.tapped_layers) * hidden),
            "midlayer.hidden_norm.weight": (hidden,),
            "midlayer.input_layernorm.weight": (hidden,),
            "midlayer.self_attn.q_proj.weight": (q_width, 2 * hidden),
            "midlayer.self_attn.k_proj.weight": (kv_width, 2 * hidden),
            "midlayer.self_attn.v_proj.weight": (kv_width, 2 * hidden),
            "midlayer.self_attn.o_proj.weight": (hidden, q_width),
            "midlayer.post_attention_layernorm.weight": (hidden,),
            "midlayer.mlp.gate_proj.weight": (mlp, hidden),
            "midlayer.mlp.up_proj.weight": (mlp, hidden),
            "midlayer.mlp.down_proj.weight": (hidden, mlp),
            "norm.weight": (hidden,),
            "lm_head.weight": (vocab_size, hidden),
            "d2t": (vocab_size,),  # a draft id plus its entry is the target's id
        }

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
        if self.is_eagle:
            tensors = {
                name.removeprefix("model.").replace("layers.0.", "midlayer."): tensor
                for name, tensor in tensors.items()
            }
            if self.shapes()["d2t"] == (self.config.vocab_size,):
                tensors.setdefault("d2t", torch.zeros(self.config.vocab_size, dtype=torch.long))
        return {
            name: tensor
            for name, tensor in tensors.items()
            if not (checkpoint.is_derived(name) or name in _EAGLE_UNREAD)
        }

    def check(self, tp_size: int, device: str) -> None:
        config, target = self.config, self.target
        if is_scale_seq(config) and not self.is_eagle:
            if num_streams(config) > 1 or config.stored_quantization:
                raise self._misfit("has several streams or is quantised")
        elif config.architectures != [_ARCHITECTURES[self.algorithm]]:
            raise self._misfit(
                f"is {config.architectures}, and {self.algorithm} takes a "
                f"{_ARCHITECTURES[self.algorithm]}"
            )
        needed = {"vocab_size": target.vocab_size, "quantization_config": None}
        if self.is_eagle:
            needed |= {"hidden_size": target.hidden_size, "num_hidden_layers": 1}
            needed |= dict.fromkeys(_EAGLE_VARIANTS)
        if device != "cpu" and config.head_dim != 128:
            needed["head_dim"] = target.head_dim
        for name, value in needed.items():
            if (found := getattr(config, name, None) or None) != value:
                raise self._misfit(f"has {name} {found}, and this model needs {value}")
        if self.is_eagle and not set(self.tapped_layers) <= set(range(target.num_hidden_layers)):
            raise self._misfit(
                f"reads the inputs of layers {self.tapped_layers}, and this model has "
                f"{target.num_hidden_layers} layers"
            )
        if not self.is_eagle and not _splits(config, tp_size):
            raise self._misfit(f"has heads or an MLP that --tp-size {tp_size} does not divide")
        if not self.is_dummy:
            self._check_tensors()

    def _check_tensors(self) -> None:
        shapes, tensors = self.shapes(), self.tensors()
        if not self.is_eagle and self.config.tie_word_embeddings:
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
        if self.is_eagle:
            ids = tensors["d2t"] + torch.arange(len(tensors["d2t"]))
            if not 0 <= ids.min() <= ids.max() < self.target.vocab_size:
                raise self._misfit("has a d2t that points outside the vocabulary")

    def _misfit(self, fault: str) -> Refused:
        return Refused(
            f"the draft {self.path} {fault}; give --speculative-draft-model-path a draft that "
            "fits, or use --speculative-algorithm NGRAM."
        )


def _splits(config: PretrainedConfig, tp_size: int) -> bool:
    fewer, more = sorted((config.num_key_value_heads, tp_size))
    split = (config.num_attention_heads, config.intermediate_size)
    return not (more % fewer or any(size % tp_size for size in split))


def _dummy(name: str, shape: tuple[int, ...]) -> torch.Tensor:
    """For timing. One row stands for all, so that it takes no memory on the host."""
    if name == "d2t":
        return torch.zeros(shape, dtype=torch.long)
    return torch.linspace(-1e-3, 1e-3, shape[-1], device="cpu").expand(shape)
