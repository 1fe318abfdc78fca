"""What sglang refuses for its own workers, and ours has: adapters, mixed chunks, more drafts."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from transformers import PretrainedConfig

from sglang.srt.scale_seq.compat import args as compat_args
from sglang.srt.scale_seq.compat.releases import within
from sglang.srt.scale_seq.errors import Refused
from sglang.srt.scale_seq.speculation.drafts.eagle3 import formats
from sglang.srt.speculative.spec_info import SpeculativeAlgorithm

if TYPE_CHECKING:
    from sglang.srt.server_args import ServerArgs


def _is_ours(server_args: ServerArgs) -> bool:
    speculates = server_args.speculative_algorithm is not None
    return speculates and compat_args.model_config(server_args).is_scale_seq


def check_as_ours(proceed: Callable[[], None], server_args: ServerArgs) -> None:
    if not _is_ours(server_args):
        return proceed()
    owner: Any = SpeculativeAlgorithm
    shown: dict[str, Any] = {"supports_mixed_chunk": lambda _: True}
    put: Any = setattr
    if within("<0.5.19"):
        owner, put = server_args, object.__setattr__
        shown = {"speculative_algorithm": "NGRAM", "enable_mixed_chunk": False}
    real = {name: getattr(owner, name) for name in shown}
    try:
        for name, value in shown.items():
            put(owner, name, value)
        proceed()
    finally:
        for name, value in real.items():
            put(owner, name, value)


def allow_adapters(proceed: Callable[[], None], server_args: ServerArgs) -> None:
    if not _is_ours(server_args):
        proceed()


def read_speculators(proceed: Callable[[], Any], model: str, _: bool, revision: str | None) -> Any:
    try:
        return proceed()
    except Refused:
        raise
    except ValueError:
        fields = PretrainedConfig.get_config_dict(model, revision=revision)[0]
        if not formats.is_speculators(fields):
            raise
    layer = formats.Layout.read(fields, target_depth=0).layer
    layer.architectures = [formats.ARCHITECTURE]
    return layer
