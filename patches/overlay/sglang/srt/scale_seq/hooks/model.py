"""The hooks of the model, its loading and its graphs."""

from .row import EXECUTOR, RUNNER, Table

HOOKS = Table()
HOOKS.add(
    "around",
    f"{EXECUTOR}.model_runner_components.attention_backend_setup"
    ":_build_full_attention_backend_from_str",
    "*, model_runner, backend_str, init_new_workspace",
    "attention.choice:create_backend",
    "A backend is chosen by name alone, and the stock one reads a wide slot as one row.",
)
HOOKS.add(
    "around",
    "sglang.srt.configs.update_config:adjust_config_with_unaligned_cpu_tp",
    "model_config, load_config, tp_size",
    "config:leave_unpadded",
    "On a CPU, sglang pads the heads and the MLP, and the checkpoint would no longer fit.",
)
HOOKS.add(
    "around",
    f"{RUNNER}._decode_cuda_graph_runner_cls",
    {"<1.0.1": "self"},
    "compat.graphs:runner_class",
    "One graph that always cascaded would slow the batches that share nothing.",
)
HOOKS.add(
    "around",
    f"{EXECUTOR}.runner.prefill_cuda_graph_runner:PrefillCudaGraphRunner._zero_padded_tail",
    {">=1.0.1": "self"},
    "attention.choice:zeroes_padding",
    "We store the K and V of padding, so its NaN would reach the dummy page.",
)
HOOKS.add(
    "around",
    "sglang.srt.model_loader.weight_utils:filter_duplicate_safetensors_files",
    {
        "<0.5.20": "hf_weights_files, hf_folder, index_file",
        ">=0.5.20": "hf_weights_files, hf_folder, index_file, allow_patterns",
    },
    "model.files:pass_stale_index",
    "transformers leaves an older run's index behind when it saves one file over its shards.",
)
HOOKS.add(
    "around",
    "sglang.srt.model_loader.loader:_get_quantization_config",
    "model_config, load_config",
    "model.quantised.methods:choose",
    "Our rules, not sglang's, say which modules of a checkpoint are quantised, and how.",
)
