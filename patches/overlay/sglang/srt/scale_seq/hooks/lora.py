"""The hooks of LoRA."""

from ..rules.features import LORA
from .row import EXECUTOR, RUNNER, TOKENIZER, WORKER, Table

HOOKS = Table(LORA)
HOOKS.add(
    "around",
    f"{RUNNER}.init_lora_manager",
    "self",
    "lora.manager:create",
    "sglang's manager counts a token as one row, and applies some adapters in part.",
)
HOOKS.add(
    "around",
    f"{EXECUTOR}.runner.decode_cuda_graph_runner:_should_record_nolora_graph",
    {">=1.0.1": "model_runner, explicitly_requested"},
    "lora.manager:records_plain_graphs",
    "A batch without adapters would pay for their GEMMs.",
)
HOOKS.add(
    "around",
    f"{WORKER}.load_lora_adapter_from_tensors",
    "self, recv_req",
    "lora.payloads:load",
    "A bad payload or checksum would end the scheduler.",
)
HOOKS.add(
    "after",
    f"{TOKENIZER}.init_lora",
    "self",
    "lora.requests:use_registry",
    "sglang miscounts an adapter's requests, and an unload then waits for ever.",
)
