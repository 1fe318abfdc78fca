"""The hooks of data parallelism."""

from .row import CONTROL, Table

_ENGINE = "sglang.srt.entrypoints.engine:Engine"
_ROUTES = {
    "init_weights_update_group": "self, obj, request",
    "destroy_weights_update_group": "self, obj, request",
    "update_weights_from_distributed": "self, obj, request",
    "update_weights_from_tensor": "self, obj, request",
    "load_lora_adapter": "self, obj, _",
    "load_lora_adapter_from_tensors": "self, obj, _",
    "unload_lora_adapter": "self, obj, _",
}

HOOKS = Table()
for _route, _parameters in _ROUTES.items():
    HOOKS.add(
        "around",
        f"{CONTROL}.{_route}",
        _parameters,
        "replicas.routes:as_one",
        "It asserts that there is one replica.",
    )
HOOKS.add(
    "around",
    {
        "<1.0.1": f"{_ENGINE}._serialize_tensors_per_rank",
        ">=1.0.1": f"{_ENGINE}.serialize_tensors_per_rank",
    },
    "self, tensors, load_format",
    "replicas.routes:serialize_for_each",
    "The replicas would all open the same handles.",
)
