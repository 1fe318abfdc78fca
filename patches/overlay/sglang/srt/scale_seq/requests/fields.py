"""The fields of a request that the model cannot serve, or that would end the scheduler.

The checks raise `ValueError`, which is HTTP 400.
"""

from __future__ import annotations

import dataclasses
import functools
from numbers import Integral
from typing import TYPE_CHECKING, Any

from sglang.srt.scale_seq import values
from sglang.srt.scale_seq.config import labels_of
from sglang.srt.scale_seq.requests import limits
from sglang.srt.scale_seq.requests.embeds import count_prompts
from sglang.srt.scale_seq.requests.sampling import settle_sampling

if TYPE_CHECKING:
    from sglang.srt.managers.tokenizer_manager import TokenizerManager

# A release has only some of these fields.
_REFUSED = {
    "a token has one embedding in each stream; send the whole prompt as input_embeds": """
        positional_embed_overrides embed_overrides
    """,
    "the model reads only text; leave it out": "image_data video_data audio_data",
    "the server gives an adapter its id; name it with lora_path": "lora_id",
    "the model has no experts, indexer or scoring head for pairs; leave it out": """
        return_routed_experts return_indexer_topk return_pooled_hidden_states
        is_cross_encoder_request
    """,
    "a prompt is one causal sequence, read at its end; send one prompt an item": """
        multi_item_delimiter_indices token_indices_to_pool decision_layout bidir_prefix_len
    """,
}

# One value for all prompts, or in a batch a list of them. sglang takes a list on trust.
_PER_PROMPT = """
    rid sampling_params return_logprob logprob_start_len top_logprobs_num return_sampling_mask
    sampling_logprobs_mode return_hidden_states lora_path lora_id custom_logit_processor
    positional_embed_overrides bootstrap_host bootstrap_port bootstrap_room bootstrap_pair_key
    decode_tp_size extra_key cache_salt modalities
"""


def check_fields(manager: TokenizerManager, request: Any, route: str) -> None:
    """Empty fields are reset, so that sglang sees them as absent."""
    _reset_empty_fields(request)
    for reason, fields in _REFUSED.items():
        for field in fields.split():
            if _is_given(getattr(request, field, None)):
                raise ValueError(f"{field} is not supported with Hidden Decoding: {reason}.")
            if isinstance(getattr(request, field, None), list):
                setattr(request, field, None)
    given = request.sampling_params
    if isinstance(given, list):
        limits.ANSWERS.check(len(given) if route else 0)
        request.sampling_params = [settle_sampling(manager, one) for one in given]
    elif given is not None:
        request.sampling_params = settle_sampling(manager, given)
    generates = hasattr(request, "return_logprob")
    classifies = bool(labels_of(manager.model_config.hf_config))
    if classifies and (generates or route.endswith("/embeddings")):
        raise ValueError("The model is a classifier; send the text to /classify.")
    if generates and not manager.is_generation:
        raise ValueError("This server only embeds; to generate, launch without --is-embedding.")
    # These routes would pass off an embedding as the scores of classes.
    if not (generates or classifies) and route.endswith(("/classify", "/score")):
        raise ValueError(
            "The model has no scoring head; use /v1/score on a server without --is-embedding."
        )
    args = manager.server_args
    labels = args.tokenizer_metrics_allowed_custom_labels or ()
    if not set(getattr(request, "custom_labels", None) or ()) <= set(labels):
        raise ValueError("custom_labels must be among --tokenizer-metrics-allowed-custom-labels.")
    is_split = args.pp_size > 1 or args.disaggregation_mode != "null"
    if is_split and _is_given(getattr(request, "return_hidden_states", None)):
        raise ValueError(
            "return_hidden_states is not supported with --pp-size or --disaggregation-mode, where "
            "the states stay in another process; ask a server without them."
        )
    if args.speculative_algorithm and _is_given(getattr(request, "return_sampling_mask", None)):
        raise ValueError(
            "return_sampling_mask is not supported with speculative decoding; leave it out, or "
            "launch without --speculative-algorithm."
        )


def _reset_empty_fields(request: Any) -> None:
    for name, default in _defaults(request.__class__).items():
        value = getattr(request, name)
        if value is not default and values.is_empty(value):
            setattr(request, name, default)


@functools.cache
def _defaults(kind: type) -> dict[str, Any]:
    fields = dataclasses.fields(kind)
    return {each.name: each.default for each in fields if each.default is not dataclasses.MISSING}


def check_batch(manager: TokenizerManager, request: Any) -> tuple[int, int]:
    """What sglang relies on as it cuts a batch up. Returns the prompts, and the samples of each."""
    given = request.sampling_params
    num_samples = (given[0] if isinstance(given, list) else given or {}).get("n", 1)
    prompts = (request.text, request.input_ids)
    sizes = {_batch_size(prompt) for prompt in prompts if prompt is not None}
    if request.input_embeds is not None:
        sizes = {count_prompts(request, manager.model_config)}
    if not sizes:
        raise ValueError("The prompt is empty; send text or input_ids.")
    if len(sizes) > 1:
        raise ValueError("text and input_ids hold other numbers of prompts; send one of them.")
    if request.input_ids is not None:
        request.text = None  # sglang would read only the ids
    size = max(sizes)
    lengths = (size or 1, (size or 1) * num_samples) if size or num_samples > 1 else ()
    for field in _PER_PROMPT.split():
        value = getattr(request, field, None)
        if isinstance(value, list) and len(value) not in lengths:
            raise ValueError(f"{field} must be one value, or in a batch a list with one a prompt.")
    chosen = getattr(request, "token_ids_logprob", None)
    if chosen and isinstance(chosen[0], list) and len(chosen) not in lengths:
        raise ValueError("token_ids_logprob must be a list of ids, or in a batch one a prompt.")
    return size or 1, num_samples


def _batch_size(prompt: Any) -> int:
    """0 for a single prompt, of text or of ids."""
    is_single = isinstance(prompt, str) or not len(prompt) or isinstance(prompt[0], Integral)
    return 0 if is_single else len(prompt)


def _is_given(value: Any) -> bool:
    if isinstance(value, list):
        return any(map(_is_given, value))
    return not values.is_empty(value) and value is not False


def ask_for_the_last_state(_serving: Any, request: Any) -> None:
    """Of an OpenAI request."""
    if getattr(request, "return_hidden_states", None) is True:
        request.return_hidden_states = "last"
