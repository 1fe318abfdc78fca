"""The steps that `ServerArgs` takes for a Hidden Decoding model, and skips for any other."""

from __future__ import annotations

from typing import TYPE_CHECKING

from sglang.srt.scale_seq.compat import args as compat_args
from sglang.srt.scale_seq.config import is_scale_seq
from sglang.srt.scale_seq.launch import budgets, cards, disaggregation, refusals, rollout
from sglang.srt.scale_seq.lora import flags as lora
from sglang.srt.scale_seq.model import files
from sglang.srt.scale_seq.quantised import flags as quantised
from sglang.srt.scale_seq.speculation import flags as speculation
from sglang.srt.scale_seq.storage import flags as storage
from sglang.srt.scale_seq.windows import flags as windows

if TYPE_CHECKING:
    from sglang.srt.server_args import ServerArgs


def prepare(server_args: ServerArgs) -> None:
    """Before sglang fills in its own defaults."""
    args = compat_args.view(server_args)
    model_config = compat_args.model_config(server_args)
    if is_scale_seq(model_config.hf_config):
        given = compat_args.given_fields(server_args)
        refusals.check_classed(given)
        refusals.check_flags(args)
        quantised.check_flags(args, model_config)
        rollout.check_flags(args, model_config)
        storage.check_flags(args)
        files.check_before_start(args, model_config)
        memory_mb = compat_args.get_device_memory_capacity(args.device)
        changes = budgets.settings(args, model_config, memory_mb) | rollout.settings(args)
        changes |= quantised.settings(args, model_config, cards.runs_e4m3(args))
        changes |= speculation.settings(args, given, model_config)
        lora.check_before_start(args, model_config)
        changes |= windows.settings(args, model_config)
        compat_args.change(server_args, changes | disaggregation.settings(args))


def activation_rows(server_args: ServerArgs, num_tokens: int) -> int:
    """The size of the activation reserve, for which sglang would take `num_tokens`."""
    model_config = compat_args.model_config(server_args)
    if not is_scale_seq(model_config.hf_config):
        return num_tokens
    return budgets.activation_rows(compat_args.view(server_args), model_config.rows_per_token)


def confirm(server_args: ServerArgs) -> None:
    """After sglang has resolved every flag."""
    model_config = compat_args.model_config(server_args)
    if is_scale_seq(model_config.hf_config):
        refusals.check_resolved(compat_args.view(server_args), model_config)
        speculation.check_company(compat_args.view(server_args))
        windows.check_backend(compat_args.view(server_args), model_config)
