"""What shows the classes in the server's `rules/flags/` to hold: a refused value, or a test."""

# A field, with a value that is refused or adjusted, unless it is a switch.
REFUSED = """
speculative_algorithm=DFLASH enable_lora_overlap_loading decoupled_spec_role=drafter
dllm_algorithm=LowConfidence training_free_loop={} enable_mis
enable_dynamic_chunking enable_pdmux enable_pd_role_switch use_ray enable_mfu_metrics

enable_dp_attention attn_dp_size=2 enable_dp_lm_head lm_head_vp_size=2 attn_cp_size=2 dcp_size=2
enable_prefill_cp enable_prefill_context_parallel enable_dsa_prefill_context_parallel
enable_cp_decode_attn_tp enable_kv_cache_sharding dwdp_size=2 dense_dwdp_size=2
enable_two_batch_overlap enable_single_batch_overlap enable_attn_tp_input_scattered
enable_layernorm_sp enable_dense_mlp_attn_tp enable_symm_mem enable_quant_communications
flashinfer_allreduce_fusion_backend=auto enable_aiter_allreduce_fusion

device=xpu dtype=float16 quantization=awq kv_cache_dtype=nvfp4 quantization_param_path=scales.json
torchao_config=int8wo modelopt_quant=fp8 modelopt_checkpoint_restore_path=saved
rl_quant_profile=profile rl_on_policy_target=fsdp enable_tf32_matmul bf16_gemm_backend=cutedsl
fp8_gemm_runner_backend=triton

attention_backend=flex_attention prefill_attention_backend=triton decode_attention_backend=triton
triton_attention_num_kv_splits=4 triton_attention_reduce_in_fp32 triton_attention_split_tile_size=64
enable_lean_attention enable_nvidia_megakernel enable_amd_monokernel enable_torch_compile
debug_cuda_graph cuda_graph_persistence=save cuda_graph_backend_decode=breakable
cuda_graph_backend_prefill=full

page_size=3 prefill_only_disable_kv_cache enable_page_major_kv_layout enable_unified_memory
kv_canary=log radix_cache_backend=other enable_session_radix_cache enable_lmcache enable_flexkv
enable_unified_cache_external_linker hicache_storage_backend=mooncake hicache_io_backend=direct
hicache_storage_key_scheme=unified
hicache_mem_layout=layer_first hicache_write_policy=write_back hicache_host_memory_mode=buffer_only
disaggregation_decode_enable_offload_kvcache

model_impl=transformers load_format=pt startup_weight_load_mode=overlap weight_cache_mode=client
custom_weight_loader=loaders.mine modelexpress_config={} cpu_offload_gb=1 offload_group_size=2
remote_instance_weight_loader_start_seed_via_transfer_engine
checkpoint_prepare_on_startup smg_grpc_mode

forward_hooks=[{}] msprobe_dump_config=probe.json debug_tensor_dump_output_folder=dumps
debug_tensor_dump_input_file=ids.npy

enable_multimodal encoder_only language_only enable_hisparse enable_dsa_cache_layer_split
enable_return_indexer_topk enable_hi_engram enable_return_routed_experts ep_size=2 moe_dp_size=2
moe_dense_tp_size=1 moe_a2a_backend=deepep enable_eplb enable_waterfill enable_paged_experts
expert_distribution_recorder_mode=stat enable_expert_distribution_metrics
expert_balancedness_report_mode=both elastic_ep_backend=mooncake enable_elastic_expert_backup
ep_join_mode=recover kt_weight_path=experts
"""

# Adjusted by rules of their own.
NEAREST = """
attention_backend prefill_attention_backend decode_attention_backend page_size
cuda_graph_backend_decode cuda_graph_backend_prefill
"""

# Refused on a prefill or decode server, and read by no other.
REFUSED_WITH_DISAGGREGATION = """
disaggregation_decode_enable_radix_cache optimistic_prefill_attempts=1
disaggregation_decode_allocation_policy=prefill_complete disaggregation_enable_kv_checksum
disaggregation_decode_host_receive_threshold=0.5
"""

# Refused too, but sglang may first rewrite them as a flag above, or ask for one.
REFUSED_INDIRECTLY = """
enable_flashinfer_allreduce_fusion grpc_mode grpc_port=20000 enable_return_aux_hidden_states
"""

# The test that shows the values which are not refused to be right.
TESTED = {
    "parity/test_parity.py::test_matches_the_reference": """
        model_path trust_remote_code device dtype page_size chunked_prefill_size max_total_tokens
        disable_radix_cache disable_overlap_schedule schedule_conservativeness
    """,
    "windows/test_windows.py::test_matches_the_reference": (
        "disable_hybrid_swa_memory swa_full_tokens_ratio"
    ),
    "scheduler/test_mixed_chunks.py::test_decoding_beside_a_long_prompt": "enable_mixed_chunk",
    "launch/test_budgets.py::test_defaults_follow_rows": "max_prefill_tokens max_running_requests",
    "launch/test_budgets.py::test_the_reserve_counts_rows": "mem_fraction_static",
    "api/test_routes.py::test_a_streaming_session": "enable_streaming_session",
    "api/test_routes.py::test_top_and_chosen_logprobs": "enable_fp32_lm_head",
    "api/test_routes.py::test_embeddings": "is_embedding",
    "api/test_routes.py::test_hidden_states": "return_hidden_states_mode",
    "api/test_hidden_states.py::test_across_a_retraction": "enable_return_hidden_states",
    "scheduler/test_admission.py::test_prompts_around_the_context_length": ("allow_auto_truncate"),
    "speculation/test_speculation.py::test_outputs_that_reach_the_contexts_end": "context_length",
    "parallel/test_parallel.py::test_matches_the_reference": "tp_size pp_size",
    "parallel/test_parallel.py::test_both_replicas_answer": "dp_size",
    "parallel/test_disaggregation.py::test_matches_the_reference": """
        disaggregation_mode disaggregation_transfer_backend num_reserved_decode_tokens
    """,
    "speculation/test_speculation.py::test_every_accepted_length": """
        speculative_algorithm speculative_draft_model_path speculative_num_draft_tokens
        speculative_num_steps
    """,
    "speculation/test_launch.py::test_the_defaults_give_a_chain": """
        speculative_draft_load_format speculative_eagle_topk speculative_ngram_max_bfs_breadth
    """,
    "lora/test_answers.py::test_mixed_batches_match_the_merged_models": (
        "lora_paths max_device_loras max_loras_per_batch"
    ),
    "lora/test_flags.py::test_a_server_that_starts_with_room_and_no_adapter": (
        "enable_lora lora_target_modules max_host_loras max_loaded_loras max_lora_rank"
    ),
    "parity/test_parity_gpu.py::test_matches_the_reference": "attention_backend",
    "parity/test_parity_gpu.py::test_padded_batches_replay_graphs": """
        cuda_graph_config cuda_graph_backend_decode cuda_graph_backend_prefill cuda_graph_bs_decode
        cuda_graph_bs_prefill cuda_graph_max_bs_decode cuda_graph_max_bs_prefill disable_cuda_graph
        disable_decode_cuda_graph disable_prefill_cuda_graph
    """,
    "weights/test_rollout_gpu.py::test_a_release_frees_the_card": (
        "enable_memory_saver enable_weights_cpu_backup"
    ),
    "parity/test_deterministic_gpu.py::test_bit_identical": "enable_deterministic_inference",
    "quantised/test_fp8_gpu.py::test_matches_the_quantised_reference_and_not_a_swap": (
        "quantization kv_cache_dtype"
    ),
    "storage/test_stored_pages.py::test_a_prefix_outlives_a_restart": (
        "hicache_storage_backend hicache_storage_backend_extra_config"
    ),
    "storage/test_host_cache_gpu.py::test_an_evicted_prefix_comes_back": (
        "enable_hierarchical_cache hicache_size hicache_ratio hicache_host_memory_fraction"
    ),
}
