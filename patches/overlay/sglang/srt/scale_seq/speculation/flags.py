"""The speculation flags: their defaults, and what is refused at start-up."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

from sglang.srt.scale_seq import switches
from sglang.srt.scale_seq.errors import Refused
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
_DRAFT_FORMATS = (None, "auto", "safetensors", "dummy")


def settings(args: ServerArgs, given: Iterable[str], target: ModelConfig) -> dict[str, Any]:
    """The fields of `args` to change. `given` are those that differ from their defaults."""
    if not args.speculative_algorithm:
        return {}
    algorithm = args.speculative_algorithm.upper()
    if algorithm not in ALGORITHMS:
        raise Refused(
            f"--speculative-algorithm {algorithm} is not supported; leave it out or use "
            f"{', '.join(ALGORITHMS)}."
        )
    _check_own_flags(args, given)
    switches.always_speculates()
    steps, tokens = args.speculative_num_steps, args.speculative_num_draft_tokens
    if steps is not None and (tokens is None or algorithm != "NGRAM"):  # as sglang ranks the two
        tokens = steps + 1
    tokens = _DEFAULT_TOKENS if tokens is None else tokens
    longest = _MAX_CHAIN_ROWS // target.rows_per_token
    if not 2 <= tokens <= longest:
        raise Refused(
            f"a chain of {tokens} tokens is not supported; use --speculative-num-draft-tokens "
            f"from 2 to {longest}, which is --speculative-num-steps plus one."
        )
    if algorithm != "NGRAM":
        DraftFiles(args, target.hf_config).check(args.tp_size, args.device)
    elif args.speculative_draft_model_path:
        raise Refused("NGRAM has no draft model; launch without --speculative-draft-model-path.")
    return dict.fromkeys(_SHAPE, 1) | {
        "speculative_num_draft_tokens": tokens,
        "speculative_num_steps": tokens - 1,
        "disable_flashinfer_autotune": True,  # its trial pass would verify a tree
    }


def _flag(field: str) -> str:
    return "--" + field.replace("_", "-")


def _check_own_flags(args: ServerArgs, given: Iterable[str]) -> None:
    for field in given:
        value = getattr(args, field)
        if field in _SHAPE:
            if value != 1:
                raise Refused(
                    f"{_flag(field)} {value} asks for a tree, and only chains are supported; "
                    f"use {_flag(field)} 1 with --speculative-num-draft-tokens {_DEFAULT_TOKENS}."
                )
        elif field == "speculative_draft_model_quantization" and value == args.quantization:
            continue  # sglang's default; the draft stays unquantized
        elif field == "speculative_draft_load_format" and value not in _DRAFT_FORMATS:
            raise Refused(f"{_flag(field)} {value} is not supported; save it as safetensors.")
        elif field == "enable_multi_layer_eagle" or (
            field.startswith("speculative_") and field not in _READ.split()
        ):
            raise Refused(f"{_flag(field)} is not supported; launch without it.")
