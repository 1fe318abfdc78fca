"""The speculation flags: their defaults, and what is refused at start-up."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, Any

from sglang.srt.scale_seq.rules.flags import spelling
from sglang.srt.scale_seq.speculation.drafts.files import DraftFiles

if TYPE_CHECKING:
    from sglang.srt.configs.model_config import ModelConfig
    from sglang.srt.server_args import ServerArgs

ALGORITHMS = ("NGRAM", "STANDALONE", "EAGLE3")
_DEFAULT_TOKENS = 4
_MAX_CHAIN_ROWS = 2048
_BREADTHS = ("speculative_ngram_min_bfs_breadth", "speculative_ngram_max_bfs_breadth")
_SHAPE = ("speculative_eagle_topk", *_BREADTHS)
_READ = """
speculative_algorithm speculative_num_steps speculative_num_draft_tokens
speculative_draft_model_path speculative_draft_model_revision speculative_draft_load_format
"""
# These would accept tokens that the model did not draw, or are for another kind of draft.
_REFUSED = """
speculative_accept_threshold_acc speculative_accept_threshold_single enable_multi_layer_eagle
"""
_DRAFT_FORMATS = (None, "auto", "safetensors", "dummy")


def nearest(
    args: ServerArgs, defaults: dict[str, Any], target: ModelConfig
) -> Iterator[tuple[str, Any]]:
    """A chain in place of a tree, and sglang's defaults for what our worker does not read."""
    if not args.speculative_algorithm:
        return
    # sglang copies --quantization there by itself. A draft stays unquantised.
    defaults = defaults | {"speculative_draft_model_quantization": args.quantization}
    for field, default in defaults.items():
        if field.startswith("speculative_") and field not in f"{_READ} {_REFUSED}".split():
            yield field, 1 if field in _SHAPE else default
    algorithm = args.speculative_algorithm.upper()
    if algorithm == "EAGLE":  # the check of the draft tells whether it is one
        yield "speculative_algorithm", "EAGLE3"
    if algorithm == "NGRAM":
        yield "speculative_draft_model_path", None
    steps, tokens = args.speculative_num_steps, args.speculative_num_draft_tokens
    if steps is not None and (tokens is None or algorithm != "NGRAM"):  # as sglang ranks the two
        tokens = steps + 1
    tokens = _DEFAULT_TOKENS if tokens is None else tokens
    tokens = min(max(tokens, 2), _MAX_CHAIN_ROWS // target.rows_per_token)
    yield "speculative_num_draft_tokens", tokens
    yield "speculative_num_steps", tokens - 1


def refusals(args: ServerArgs, given: Iterable[str]) -> Iterator[str]:
    """`given` are the fields that differ from their defaults."""
    if not args.speculative_algorithm:
        return
    if args.speculative_algorithm.upper() not in ALGORITHMS:
        yield (
            f"--speculative-algorithm {args.speculative_algorithm} is not supported; leave it out "
            f"or use {', '.join(ALGORITHMS)}."
        )
    for field in sorted(set(given) & set(_REFUSED.split())):
        yield f"{spelling(field)} is not supported; launch without it."
    if (form := args.speculative_draft_load_format) not in _DRAFT_FORMATS:
        yield f"--speculative-draft-load-format {form} is not supported; save it as safetensors."


def check_draft(args: ServerArgs, target: ModelConfig) -> None:
    if (args.speculative_algorithm or "").upper() in ("STANDALONE", "EAGLE3"):
        DraftFiles.of(args, target.hf_config).check(args.tp_size, args.device)


def settings(args: ServerArgs) -> dict[str, Any]:
    """FlashInfer's trial pass would verify a tree."""
    return {"disable_flashinfer_autotune": True} if args.speculative_algorithm else {}
