"""The hooks of LoRA."""

from .row import CONTROL, EXECUTOR, RUNNER, TOKENIZER, WORKER, Table

HOOKS = Table()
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
    "lora.registry:use_registry",
    "sglang miscounts an adapter's requests, and an unload then waits for ever.",
)
HOOKS.add(
    "after",
    f"{TOKENIZER}.init_request_dispatcher",
    "self",
    "lora.agreement:compare_replies",
    "A folder may change between two replicas' reads, and a load may fail on one alone.",
)
HOOKS.add(
    "around",
    f"{TOKENIZER}._resolve_lora_path",
    "self, obj",
    "lora.registry:resolve",
    "An evicted adapter would be read again from files that may have changed.",
)
for _route in ("load_lora_adapter", "load_lora_adapter_from_tensors"):
    HOOKS.add(
        "around",
        f"{CONTROL}.{_route}",
        "self, obj, _",
        "lora.registry:load",
        "A request between an unload and a load would keep the name for the old adapter.",
    )
HOOKS.add(
    "around",
    f"{CONTROL}.unload_lora_adapter",
    "self, obj, _",
    "lora.registry:unload",
    "Only here can an unload be told from an eviction.",
)
