"""The hooks of 4-bit KV."""

from .row import BUILDER, EXECUTOR, FLUSH, RUNNER, SCHEDULER, WINDOW_POOLS, Table

HOOKS = Table()
HOOKS.add(
    "around",
    f"{RUNNER}.configure_kv_cache_dtype",
    "self",
    "int4.pool:choose_dtype",
    "sglang has no dtype for it.",
)
HOOKS.add(
    "around",
    f"{EXECUTOR}.pool_configurator:DefaultPoolConfigurator._compute_cell_size",
    {"<1.0.1": "self, kvc, num_layers", ">=1.0.1": "self, kvc, num_layers, dcp_size"},
    "int4.pool:price",
    "sglang prices a value as a whole byte.",
)
HOOKS.add(
    "around",
    f"{BUILDER}._build_mha_kv_pool",
    "self, *, max_total_num_tokens, mha_pool_class, quant_method",
    "int4.pool:build",
    "A slot is not made of heads.",
)
HOOKS.add(
    "around",
    f"{BUILDER}._build_hybrid_swa_kv_pool",
    WINDOW_POOLS,
    "int4.pool:build_pair",
    "As above, in both pools of a model with a window.",
)
HOOKS.add(
    "around",
    f"{SCHEDULER}.flush_cache",
    FLUSH,
    "int4.calibration:note_flush",
    "Only now may the basis change.",
)
HOOKS.add(
    "before",
    f"{SCHEDULER}.run_batch",
    "self, batch, pp_proxy_tensors",
    "int4.calibration:settle",
    "New weights would be rounded in the basis of the old ones.",
)
