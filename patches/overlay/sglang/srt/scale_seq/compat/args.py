"""How a release reads and changes `ServerArgs` while it resolves them."""

from __future__ import annotations

import dataclasses
from typing import TYPE_CHECKING, Any

import msgspec

from sglang.srt.scale_seq.compat.releases import within

if TYPE_CHECKING:
    from sglang.srt.configs.model_config import ModelConfig
    from sglang.srt.server_args import ServerArgs

__all__ = ["change", "get_device_memory_capacity", "model_config"]

if within(">=1.0.1"):
    from sglang.srt.utils.device import get_device_memory_capacity
else:
    from sglang.srt.utils.common import get_device_memory_capacity

if within(">=0.5.19"):
    from sglang.srt.arg_groups.model_override_base import model_config_of, resolved_view
    from sglang.srt.arg_groups.overrides import declare_resolution

    def change(server_args: ServerArgs, fields: dict[str, Any]) -> None:
        declare_resolution(server_args, "scale_seq", **fields)

    def model_config(server_args: ServerArgs) -> ModelConfig:
        return model_config_of(server_args)

else:
    from sglang.srt.arg_groups.overrides import resolved_view

    def change(server_args: ServerArgs, fields: dict[str, Any]) -> None:
        for name, value in fields.items():
            setattr(server_args, name, value)

    def model_config(server_args: ServerArgs) -> ModelConfig:
        return server_args.get_model_config()


def view(server_args: ServerArgs) -> ServerArgs:
    """The fields as resolved so far. Those of `server_args` itself may be as they were given."""
    return resolved_view(server_args)


def defaults(server_args: ServerArgs) -> dict[str, Any]:
    read: Any = msgspec.structs.fields if within(">=0.5.20") else dataclasses.fields
    return {
        field.name: field.default_factory() if callable(field.default_factory) else field.default
        for field in read(type(server_args))
        if not field.name.startswith("_")
    }


def given_fields(server_args: ServerArgs) -> list[str]:
    """The fields that differ from their defaults."""
    usual = defaults(server_args)
    return [name for name, default in usual.items() if getattr(server_args, name) != default]
