"""The flags that no test shows to be right for Hidden Decoding models."""

# Fields of ServerArgs that must stay off.
OFF = {
    "is not supported": """
        enable_return_aux_hidden_states dllm_algorithm
        training_free_loop enable_mis enable_dynamic_chunking enable_pdmux enable_pd_role_switch
        enable_dp_attention enable_dp_lm_head enable_prefill_cp enable_prefill_context_parallel
        enable_dsa_prefill_context_parallel enable_cp_decode_attn_tp enable_kv_cache_sharding
        enable_two_batch_overlap enable_single_batch_overlap enable_attn_tp_input_scattered
        enable_symm_mem enable_quant_communications use_ray
        quantization_param_path torchao_config modelopt_quant modelopt_checkpoint_restore_path
        rl_quant_profile rl_on_policy_target enable_tf32_matmul
        enable_torch_compile debug_cuda_graph cuda_graph_persistence
        prefill_only_disable_kv_cache enable_page_major_kv_layout enable_unified_memory
        radix_cache_backend enable_session_radix_cache enable_lmcache enable_flexkv
        enable_unified_cache_external_linker
        disaggregation_decode_enable_offload_kvcache
        cpu_offload_gb checkpoint_prepare_on_startup custom_weight_loader
        remote_instance_weight_loader_start_seed_via_transfer_engine modelexpress_config
    """,
    "needs sglang's own layers, which this model does not use": """
        enable_flashinfer_allreduce_fusion flashinfer_allreduce_fusion_backend
        enable_aiter_allreduce_fusion enable_layernorm_sp enable_dense_mlp_attn_tp
        enable_nvidia_megakernel enable_amd_monokernel enable_lean_attention
        triton_attention_reduce_in_fp32 triton_attention_split_tile_size
        forward_hooks msprobe_dump_config debug_tensor_dump_output_folder
        debug_tensor_dump_input_file
    """,
    "is for another kind of model": """
        enable_multimodal encoder_only language_only enable_hisparse enable_dsa_cache_layer_split
        enable_return_indexer_topk enable_hi_engram enable_return_routed_experts enable_eplb
        enable_paged_experts enable_waterfill enable_expert_distribution_metrics
        expert_distribution_recorder_mode elastic_ep_backend enable_elastic_expert_backup
        ep_join_mode kt_weight_path
    """,
    "would count a token as one row": "enable_mfu_metrics",
    "would bypass the checks on requests": "smg_grpc_mode grpc_mode grpc_port",
}

# Fields with the values that they may have. None stands for leaving the flag out.
ALLOWED: dict[str, tuple[object, ...]] = {
    "attn_cp_size": (1,),
    "attn_dp_size": (1,),
    "bf16_gemm_backend": ("auto",),
    "dcp_size": (1,),
    "decoupled_spec_role": ("null",),
    "dense_dwdp_size": (None, 1),
    "device": ("cuda", "cpu"),
    "dwdp_size": (1,),
    "ep_size": (1,),
    "expert_balancedness_report_mode": ("off",),
    "fp8_gemm_runner_backend": ("auto",),
    "hicache_host_memory_mode": (None, "cache"),
    "hicache_io_backend": ("kernel",),
    "hicache_mem_layout": ("page_first",),
    "hicache_storage_backend": (None, "file"),
    "hicache_storage_key_scheme": ("rank-suffix",),
    "hicache_write_policy": ("write_through",),
    "kv_cache_dtype": ("auto", "bf16", "bfloat16", "fp8_e4m3", "fp8_e5m2"),
    "kv_canary": ("none",),
    "lm_head_vp_size": (1,),
    "load_format": ("auto", "safetensors", "dummy"),
    "model_impl": ("auto", "sglang"),
    "moe_a2a_backend": (None, "none"),
    "moe_dense_tp_size": (None,),
    "moe_dp_size": (1,),
    "offload_group_size": (-1,),
    "quantization": (None, "fp8", "compressed-tensors"),
    "startup_weight_load_mode": ("serial",),
    "triton_attention_num_kv_splits": (8,),
    "weight_cache_mode": ("off",),
}
