"""The speculation flags: their defaults, and what is refused at start-up."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

from sglang.srt.scale_seq import switches
from sglang.srt.scale_seq.compat.releases import within
from sglang.srt.scale_seq.errors import Refused
from sglang.srt.scale_seq.speculation.drafts.files import DraftFiles

if TYPE_CHECKING:
    from sglang.srt.configs.model_config import ModelConfig
    from sglang.srt.server_args import ServerArgs

# What runs on each device. Any other pair is refused.
ALGORITHMS = {
    "cpu": ("NGRAM", "STANDALONE", "EAGLE3"),
    "cuda": ("NGRAM", "STANDALONE", "EAGLE3"),
}
_RELEASES = ("==0.5.17", ">=1.0.1")
_DEFAULT_TOKENS = 4
_MAX_CHAIN_ROWS = 2048
_BREADTHS = ("speculative_ngram_min_bfs_breadth", "speculative_ngram_max_bfs_breadth")
_SHAPE = ("speculative_eagle_topk", *_BREADTHS)
_READ = """
speculative_algorithm speculative_num_steps speculative_num_draft_tokens
speculative_draft_model_path speculative_draft_model_revision speculative_draft_load_format
"""
# Fields, with the values under which speculation is tested.
_NEEDED: dict[str, tuple[object, ...]] = {
    "attention_backend": (None, "fa3", "triton", "torch_native"),
    "disaggregation_mode": ("null",),
    "dp_size": (1,),
    "pp_size": (1,),
    "speculative_draft_load_format": (None, "auto", "safetensors", "dummy"),
}
_OFF = """
enable_custom_logit_processor enable_deterministic_inference enable_hierarchical_cache enable_lora
enable_memory_saver enable_mixed_chunk enable_multi_layer_eagle enable_return_hidden_states
enable_streaming_session enable_watermark is_embedding lora_paths return_hidden_states_mode
"""


def settings(args: ServerArgs, given: Iterable[str], target: ModelConfig) -> dict[str, Any]:
    """The fields of `args` to change. `given` are those that differ from their defaults."""
    if not args.speculative_algorithm:
        return {}
    algorithm = args.speculative_algorithm.upper()
    _check_algorithm(algorithm, args.device)
    _check_own_flags(args, given)
    check_company(args)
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


def check_company(args: ServerArgs) -> None:
    """Refuse the other features that no test runs together with speculation."""
    if not args.speculative_algorithm:
        return
    found = [_flag(field) for field in _OFF.split() if getattr(args, field, None)]
    found += [
        f"{_flag(field)} {getattr(args, field)}"
        for field, allowed in _NEEDED.items()
        if getattr(args, field) not in allowed
    ]
    if found:
        raise Refused(
            f"{found[0]} is not supported with --speculative-algorithm; launch without one of them."
        )


def _flag(field: str) -> str:
    return "--" + field.replace("_", "-")


def _check_algorithm(algorithm: str, device: str) -> None:
    if not any(map(within, _RELEASES)):
        raise Refused(
            "--speculative-algorithm is not supported on this release of sglang; "
            "use 0.5.17 or 1.0.1, or launch without it."
        )
    if algorithm not in ALGORITHMS[device]:
        raise Refused(
            f"--speculative-algorithm {algorithm} is not supported on {device}; "
            f"leave it out or use {', '.join(ALGORITHMS[device])}."
        )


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
        elif field.startswith("speculative_") and field not in _READ.split():
            raise Refused(f"{_flag(field)} is not supported; launch without it.")
