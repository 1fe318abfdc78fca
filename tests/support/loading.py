"""Build a model in this process, on the CPU, through sglang's own config parser and loader."""

import contextlib
import inspect
import os
import shlex
from unittest import mock

import torch

from support.launching import parser
from support.server import unused_models


@contextlib.contextmanager
def _launched(model, flags):
    from sglang.srt import runtime_context
    from sglang.srt.server_args import ServerArgs

    given = parser().parse_args(["--model-path", str(model), "--device=cpu", *shlex.split(flags)])
    # Resolving the flags sets variables, which later servers must not inherit.
    with mock.patch.dict(os.environ, SGLANG_DISABLED_MODEL_ARCHS=unused_models()):
        args = ServerArgs.from_cli_args(given)
        if hasattr(args, "resolve_once"):
            args.resolve_once()
        ranks = getattr(runtime_context, "SpawnRanks", None)  # a release may want them stated
        runtime_context.publish(args, role="test", **({"ranks": ranks(0)} if ranks else {}))
        default_dtype = torch.get_default_dtype()
        try:
            yield args
        finally:  # a load that fails leaves the model's dtype as the default
            torch.set_default_dtype(default_dtype)


@contextlib.contextmanager
def single_rank(model, folder):
    """The process groups that sglang's layers ask for. `model` is any sound checkpoint."""
    from sglang.srt.distributed import parallel_state

    with _launched(model, ""):
        parallel_state.init_distributed_environment(
            world_size=1,
            rank=0,
            local_rank=0,
            distributed_init_method=f"file://{folder}/rendezvous",
            backend="gloo",
        )
        parallel_state.initialize_model_parallel()
    try:
        yield
    finally:
        parallel_state.destroy_model_parallel()
        parallel_state.destroy_distributed_environment()


def load(model, flags=""):
    """The model and its `ModelConfig`, or whatever would stop a start. Needs `single_rank`."""
    with _launched(model, flags) as args:
        from sglang.srt.configs.device_config import DeviceConfig
        from sglang.srt.configs.load_config import LoadConfig
        from sglang.srt.configs.model_config import ModelConfig
        from sglang.srt.layers.dp_attention import initialize_dp_attention
        from sglang.srt.model_loader import get_model

        config = ModelConfig.from_server_args(args)
        wanted = inspect.signature(initialize_dp_attention).parameters  # differs by release
        initialize_dp_attention(*(args, config)[: len(wanted)])  # stock models ask for it
        loaded = get_model(
            model_config=config, load_config=LoadConfig(), device_config=DeviceConfig("cpu")
        )
    return loaded, config
