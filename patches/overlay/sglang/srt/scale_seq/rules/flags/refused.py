"""The flags that no test shows to be right for Hidden Decoding models."""

# Fields of ServerArgs that must stay off.
OFF = {
    "is not supported": """
        enable_return_aux_hidden_states dllm_algorithm training_free_loop enable_mis
        enable_pd_role_switch enable_kv_cache_sharding enable_quant_communications use_ray
        quantization_param_path torchao_config modelopt_quant modelopt_checkpoint_restore_path
        rl_quant_profile rl_on_policy_target enable_tf32_matmul debug_cuda_graph
        enable_unified_memory enable_session_radix_cache enable_lmcache enable_flexkv
        enable_unified_cache_external_linker disaggregation_decode_enable_offload_kvcache
        cpu_offload_gb checkpoint_prepare_on_startup custom_weight_loader
        remote_instance_weight_loader_start_seed_via_transfer_engine modelexpress_config
    """,
    "needs sglang's own layers, which this model does not use": """
        forward_hooks msprobe_dump_config debug_tensor_dump_output_folder
        debug_tensor_dump_input_file
    """,
    "is for another kind of model": """
        enable_multimodal encoder_only language_only enable_hisparse enable_dsa_cache_layer_split
        enable_return_indexer_topk enable_hi_engram enable_return_routed_experts
        enable_paged_experts enable_expert_distribution_metrics expert_distribution_recorder_mode
        elastic_ep_backend enable_elastic_expert_backup ep_join_mode kt_weight_path
    """,
    "would count a token as one row": "enable_mfu_metrics",
    "would bypass the checks on requests": "smg_grpc_mode grpc_mode grpc_port",
}

# Fields with the values that they may have. None stands for leaving the flag out.
ALLOWED: dict[str, tuple[object, ...]] = {
    "decoupled_spec_role": ("null",),
    "device": ("cuda", "cpu"),
    "expert_balancedness_report_mode": ("off",),
    "hicache_host_memory_mode": (None, "cache"),
    "hicache_storage_backend": (None, "file"),
    "hicache_storage_key_scheme": ("rank-suffix",),
    "kv_cache_dtype": ("auto", "bf16", "bfloat16", "fp8_e4m3", "fp8_e5m2", "int4"),
    "kv_canary": ("none",),
    "load_format": ("auto", "safetensors", "dummy"),
    "model_impl": ("auto", "sglang"),
    "offload_group_size": (-1,),
    "quantization": (None, "fp8", "compressed-tensors"),
    "weight_cache_mode": ("off",),
}
