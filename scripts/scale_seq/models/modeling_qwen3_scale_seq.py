# SPDX-License-Identifier: Apache-2.0
"""Hidden Decoding Qwen3 for transformers.

A token becomes n rows, one from each embedding table, and the head reads the last. Whatever goes
in or comes out counts tokens: ids, masks, positions, labels, logits, hidden states and the cache.
Only the config's `sliding_window` counts rows.

This file is copied into checkpoints, so it needs only torch and transformers.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from transformers import (
    Cache,
    DynamicCache,
    Qwen3Config,
    Qwen3ForCausalLM,
    Qwen3ForSequenceClassification,
    Qwen3ForTokenClassification,
    Qwen3Model,
)
from transformers.integrations import is_deepspeed_zero3_enabled
from transformers.modeling_outputs import BaseModelOutputWithPast
from transformers.models.qwen3.modeling_qwen3 import Qwen3PreTrainedModel, Qwen3RotaryEmbedding
from transformers.utils.generic import can_return_tuple, merge_with_config_defaults

# What flash attention is told about packed sequences.
_PACKED_LENGTHS = ("cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k")


class Qwen3ScaleSeqConfig(Qwen3Config):
    """Qwen3's config plus `scale_seq_times`, the number of extra embedding tables.

    RoPE turns a row as Qwen3 would at its position over `scale_seq_position_scale`.
    """

    model_type = "qwen3_scale_seq"
    _auto_class = "AutoConfig"  # so that `save_pretrained` writes this file too

    scale_seq_times: int = 0
    scale_seq_position_scale: float | int | None = None

    def __post_init__(self, **kwargs: Any) -> None:
        self.scale_seq_times = int(self.scale_seq_times)
        # scale-seq 0.2 saved this class with no scale, and kept it as RoPE's linear factor.
        is_old = "modeling_qwen3_scale_seq.Qwen3ScaleSeqConfig" in str(kwargs.get("auto_map"))
        if self.scale_seq_position_scale is None and not (is_old or "converted_from" in kwargs):
            self.scale_seq_position_scale = 1.0
        # transformers lets a `rope_scaling` that was added by hand reset the base to 10,000.
        theta = (self.rope_parameters or {}).get("rope_theta")
        if theta and kwargs.get("rope_scaling"):
            kwargs["rope_scaling"] = {"rope_theta": theta, **kwargs["rope_scaling"]}
        super().__post_init__(**kwargs)


def _give_peft_qwen3s_defaults() -> None:
    """It looks up each method's target modules by the model's type."""
    try:
        from peft.utils import constants
    except ImportError:
        return
    for defaults in vars(constants).values():
        if isinstance(defaults, dict) and "qwen3" in defaults:
            defaults.setdefault(Qwen3ScaleSeqConfig.model_type, defaults["qwen3"])


_give_peft_qwen3s_defaults()


class RowRotaryEmbedding(Qwen3RotaryEmbedding):
    def __init__(self, config: Qwen3ScaleSeqConfig) -> None:
        super().__init__(config)
        n, scale = config.scale_seq_times + 1, config.scale_seq_position_scale
        if scale is None and n > 1 and self.rope_type == "yarn":
            raise ValueError(
                "An earlier scale-seq made this checkpoint, and kept its position scale where YaRN "
                f"now stands. Convert it: scale-seq expand FOLDER NEW --streams {n}"
            )
        self.position_scale = scale or 1

    @torch.no_grad()
    def forward(self, x: torch.Tensor, position_ids: torch.Tensor) -> tuple[torch.Tensor, ...]:
        frequencies = self.inv_freq.to(x.device, torch.float32) / self.position_scale
        angles = (position_ids[..., None].float() * frequencies).tile(2)
        return tuple((y * self.attention_scaling).to(x.dtype) for y in (angles.cos(), angles.sin()))


class _RowCache:
    """Shows the layers a cache in rows. The cache itself holds a token's n rows in one entry.

    So its length, `crop` and a static cache's size all count tokens, as `generate` assumes. It
    takes a sliding window for tokens too, so it keeps more than the masks, in rows, let through.
    """

    def __init__(self, cache: Cache, num_streams: int, head_dim: int) -> None:
        self.cache, self.num_streams = cache, num_streams
        self.is_compileable, self.is_sliding = cache.is_compileable, cache.is_sliding
        layer: Any
        for layer in cache.layers:  # prefix tuning gives a token one row, which stands for all
            if layer.keys is not None and layer.keys.shape[-1] == head_dim and num_streams > 1:
                layer.keys, layer.values = (
                    layer.keys.tile(num_streams),
                    layer.values.tile(num_streams),
                )

    def update(
        self, keys: torch.Tensor, values: torch.Tensor, layer_idx: int
    ) -> tuple[torch.Tensor, ...]:
        """[batch, heads, rows, head_dim] in and out; [batch, heads, tokens, n * head_dim] kept."""
        batch, heads, _, head_dim = keys.shape
        wide = (batch, heads, -1, self.num_streams * head_dim)
        kept = self.cache.update(keys.reshape(wide), values.reshape(wide), layer_idx)
        return tuple(x.reshape(batch, heads, -1, head_dim) for x in kept)

    def get_seq_length(self, layer_idx: int = 0) -> int:
        return self.cache.get_seq_length(layer_idx) * self.num_streams

    get_query_offset = get_seq_length

    def get_mask_sizes(self, num_rows: int, layer_idx: int) -> tuple[int, ...]:
        sizes = self.cache.get_mask_sizes(num_rows // self.num_streams, layer_idx)
        return tuple(size * self.num_streams for size in sizes)


def _mask_in_rows(mask: torch.Tensor, num_streams: int, num_cached_tokens: int) -> torch.Tensor:
    """From [batch, keys] or [batch, heads, queries, keys], in tokens."""
    mask = mask.repeat_interleave(num_streams, dim=-1)
    if mask.ndim == 2:
        return mask
    mask = mask.repeat_interleave(num_streams, dim=-2)
    queries, keys = (torch.arange(size, device=mask.device) for size in mask.shape[-2:])
    queries = queries[:, None] + num_cached_tokens * num_streams
    later_in_own_token = (keys > queries) & (keys // num_streams == queries // num_streams)
    hidden = torch.finfo(mask.dtype).min if mask.is_floating_point() else 0
    return mask.masked_fill(later_in_own_token, hidden)


class _WideEmbeddings(torch.Tensor):
    """[batch, tokens, n * hidden]. A soft prompt of one row a token that joins it fills all n."""

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with torch._C.DisableTorchFunctionSubclass():
            if func is torch.cat:
                width = max(part.shape[-1] for part in args[0])
                args = ([part.tile(width // part.shape[-1]) for part in args[0]], *args[1:])
            return func(*args, **kwargs or {})


class _WordEmbeddings(nn.Module):
    """What prompt tuning embeds tokens with. It would take the first table alone."""

    def __init__(self, embed: Callable[[torch.Tensor], torch.Tensor], first: Any) -> None:
        super().__init__()
        self.embed, self.num_embeddings = embed, len(first.weight)
        self.__dict__["weight"] = first.weight  # PEFT asks for its device, and must not own it

    def forward(self, input_ids: torch.Tensor) -> torch.Tensor:
        if input_ids.ndim == 1:  # the tokens that a soft prompt starts from, one row each
            return self.embed(input_ids).mean(-2)
        return self.embed(input_ids).flatten(-2).as_subclass(_WideEmbeddings)


def _peft_adapters(table: nn.Module) -> dict[str, dict[str, Any]]:
    """Those with which PEFT trains a copy of this table, or of some rows, and their options."""
    if hasattr(table, "token_adapter"):
        indices = getattr(table.token_adapter, "token_indices", {})
        return {name: {"token_indices": each} for name, each in indices.items()}
    return {name: {} for name in getattr(table, "modules_to_save", ())}


class Qwen3ScaleSeqPreTrainedModel(Qwen3PreTrainedModel):
    config: Qwen3ScaleSeqConfig
    config_class = Qwen3ScaleSeqConfig

    @property
    def embeddings(self) -> nn.Module:
        """Where PEFT looks first. It is no part of the model's tree of modules."""
        body: Any = self.base_model
        return nn.ModuleDict({"word_embeddings": _WordEmbeddings(body.embed, body.embed_tokens)})

    def resize_token_embeddings(
        self,
        new_num_tokens: int | None = None,
        pad_to_multiple_of: int | None = None,
        mean_resizing: bool = True,
    ) -> nn.Embedding:
        """Resize every table, and return the first.

        PEFT saves only that one with an adapter. So the others' new rows are always their mean,
        which comes out the same when the model is resized again to load the adapter.
        """
        first = super().resize_token_embeddings(new_num_tokens, pad_to_multiple_of, mean_resizing)
        tables: Any = self.base_model.scale_seq_embed_tokens_list
        for index, table in enumerate(tables):
            known, is_sharded = table.num_embeddings, is_deepspeed_zero3_enabled()
            table = self._get_resized_embeddings(table, self.config.vocab_size, None, is_sharded)
            if not is_sharded:  # transformers' own mean has noise
                table.weight.data[known:] = table.weight.data[:known].mean(0, dtype=torch.float32)
            tables[index] = table
        return first


class Qwen3ScaleSeqModel(Qwen3ScaleSeqPreTrainedModel, Qwen3Model):
    _auto_class: Any = "AutoModel"

    def __init__(self, config: Qwen3ScaleSeqConfig) -> None:
        super().__init__(config)
        self.num_streams = config.scale_seq_times + 1
        self.rotary_emb = RowRotaryEmbedding(config)
        self.scale_seq_embed_tokens_list = nn.ModuleList(
            nn.Embedding(config.vocab_size, config.hidden_size, self.padding_idx)
            for _ in range(config.scale_seq_times)
        )
        self.post_init()

    def __setattr__(self, name: str, value: Any) -> None:
        """When PEFT wraps `embed_tokens` to train it, the other tables get the same wrapper."""
        super().__setattr__(name, value)
        if name != "embed_tokens" or not (adapters := _peft_adapters(value)):
            return
        (adapter, options), *_ = adapters.items()
        is_frozen = not any(weight.requires_grad for weight in value.parameters())
        for index, table in enumerate(self.scale_seq_embed_tokens_list):
            if not _peft_adapters(table):
                wrapper = self.scale_seq_embed_tokens_list[index] = type(value)(
                    table, adapter, **options
                )
                wrapper.set_adapter(value.active_adapters, inference_mode=is_frozen)

    def embed(self, input_ids: torch.Tensor) -> torch.Tensor:
        """[batch, tokens] to [batch, tokens, n, hidden], the shape that `inputs_embeds` has."""
        adapters, tables = (
            _peft_adapters(self.embed_tokens).keys(),
            self.scale_seq_embed_tokens_list,
        )
        if adapters and not all(adapters <= _peft_adapters(table).keys() for table in tables):
            names = [
                "embed_tokens",
                *(f"scale_seq_embed_tokens_list.{i}" for i in range(len(tables))),
            ]
            raise ValueError(
                "A second adapter would train only the first of the embedding tables. Write "
                f"modules_to_save={[*names, 'lm_head']} in its config."
            )
        first = self.embed_tokens(input_ids)
        others = (table(input_ids).to(first) for table in self.scale_seq_embed_tokens_list)
        return torch.stack([first, *others], dim=-2)

    @can_return_tuple
    @merge_with_config_defaults
    def forward(
        self,
        input_ids: torch.Tensor | None = None,
        attention_mask: torch.Tensor | None = None,
        position_ids: torch.Tensor | None = None,
        past_key_values: Cache | None = None,
        inputs_embeds: torch.Tensor | None = None,
        use_cache: bool | None = None,
        **kwargs: Any,
    ) -> BaseModelOutputWithPast:
        n = self.num_streams
        rows = self._rows(input_ids, inputs_embeds)
        cache = past_key_values
        if use_cache and cache is None:
            cache = DynamicCache(config=self.config)
        if attention_mask is not None:
            num_cached_tokens = 0 if cache is None else cache.get_seq_length()
            attention_mask = _mask_in_rows(attention_mask, n, num_cached_tokens)
        if position_ids is not None:
            streams = torch.arange(n, device=position_ids.device)
            position_ids = (position_ids[..., None] * n + streams).flatten(-2)
        kwargs |= {key: kwargs[key] * n for key in _PACKED_LENGTHS if kwargs.get(key) is not None}

        body = Qwen3Model.forward(  # llm-compressor traces a copy of this, where super() fails
            self,
            inputs_embeds=rows,
            attention_mask=attention_mask,
            position_ids=position_ids,
            past_key_values=None if cache is None else _RowCache(cache, n, self.config.head_dim),
            use_cache=use_cache,
            return_dict=True,
            **kwargs,
        )

        last = slice(n - 1, None, n)
        states, weights = body.hidden_states, body.attentions
        return BaseModelOutputWithPast(
            last_hidden_state=body.last_hidden_state[:, last].contiguous(),
            past_key_values=cache if use_cache else None,
            hidden_states=states and tuple(x if x is None else x[:, last] for x in states),
            # How much a token's last row attends to all the rows of each token.
            attentions=weights
            and tuple(x[:, :, last].unflatten(-1, (-1, n)).sum(-1) for x in weights),
        )

    def _rows(self, input_ids: torch.Tensor | None, embeds: torch.Tensor | None) -> torch.Tensor:
        """[batch, tokens * n, hidden]"""
        if input_ids is not None and embeds is None:
            return self.embed(input_ids).flatten(1, 2)
        if input_ids is not None or embeds is None:
            raise ValueError("Give either input_ids or inputs_embeds.")
        shape = (self.num_streams, self.config.hidden_size)
        if embeds.shape[2:] not in (shape, (shape[0] * shape[1],)):
            raise ValueError(
                f"inputs_embeds has shape {list(embeds.shape)}, but a token has a row from each "
                f"table: give [batch, tokens, {self.num_streams}, {self.config.hidden_size}], as "
                "`model.model.embed(input_ids)` returns it."
            )
        return embeds.reshape(len(embeds), -1, shape[1])


class Qwen3ScaleSeqForCausalLM(Qwen3ScaleSeqPreTrainedModel, Qwen3ForCausalLM):
    """Qwen3's own head, loss and `generate`, since the body gives one state a token."""

    _auto_class: Any = "AutoModelForCausalLM"

    def __init__(self, config: Qwen3ScaleSeqConfig) -> None:
        Qwen3PreTrainedModel.__init__(self, config)  # Qwen3ForCausalLM's would build a plain body
        self.model = Qwen3ScaleSeqModel(config)
        self.vocab_size = config.vocab_size
        self.lm_head = nn.Linear(config.hidden_size, config.vocab_size, bias=False)
        self.post_init()

    @staticmethod
    def create_masks_for_generate(attention_mask: torch.Tensor | None, **_: Any) -> Any:
        """Leave a static cache's mask to the body, which knows the rows."""
        return attention_mask


class Qwen3ScaleSeqForSequenceClassification(
    Qwen3ScaleSeqPreTrainedModel, Qwen3ForSequenceClassification
):
    """A reward model: the scores of the last token that is no padding."""

    _auto_class: Any = "AutoModelForSequenceClassification"

    def __init__(self, config: Qwen3ScaleSeqConfig) -> None:
        Qwen3PreTrainedModel.__init__(self, config)
        self.model, self.num_labels = Qwen3ScaleSeqModel(config), config.num_labels or 0
        self.score = nn.Linear(config.hidden_size, self.num_labels, bias=False)
        self.post_init()


class Qwen3ScaleSeqForTokenClassification(
    Qwen3ScaleSeqPreTrainedModel, Qwen3ForTokenClassification
):
    """A critic: scores for each token."""

    _auto_class: Any = "AutoModelForTokenClassification"

    def __init__(self, config: Qwen3ScaleSeqConfig) -> None:
        Qwen3PreTrainedModel.__init__(self, config)
        self.model, self.num_labels = Qwen3ScaleSeqModel(config), config.num_labels or 0
        rates = (getattr(config, name, None) for name in ("classifier_dropout", "hidden_dropout"))
        self.dropout = nn.Dropout(next((rate for rate in rates if rate is not None), 0.1))
        has_bias = getattr(config, "token_classification_bias", True)
        self.score = nn.Linear(config.hidden_size, self.num_labels, bias=has_bias)
        self.post_init()
