"""Every field of `ServerArgs` in the supported releases, and why it is safe.

A name in `REFUSED` or `TESTED` wins over a pattern. A pattern stands only for a family whose
every member, present or to come, is safe for the same reason.
"""

# A field, with a value that is refused unless it is a switch.
REFUSED = """
enable_lora lora_paths=adapter speculative_algorithm=NGRAM decoupled_spec_role=drafter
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
enable_unified_cache_external_linker hicache_storage_backend=file hicache_io_backend=direct
hicache_mem_layout=layer_first hicache_write_policy=write_back hicache_host_memory_mode=buffer_only
disaggregation_decode_enable_offload_kvcache

model_impl=transformers load_format=pt startup_weight_load_mode=overlap weight_cache_mode=client
custom_weight_loader=loaders.mine modelexpress_config={} cpu_offload_gb=1 offload_group_size=2
remote_instance_weight_loader_start_seed_via_transfer_engine enable_memory_saver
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
    "server/test_parity.py::test_matches_the_reference": """
        model_path trust_remote_code device dtype page_size chunked_prefill_size max_total_tokens
        disable_radix_cache disable_overlap_schedule schedule_conservativeness
    """,
    "server/test_mixed_chunks.py::test_decoding_beside_a_long_prompt": "enable_mixed_chunk",
    "server/test_budgets.py::test_defaults_follow_rows": "max_prefill_tokens max_running_requests",
    "server/test_budgets.py::test_the_reserve_counts_rows": "mem_fraction_static",
    "server/test_routes.py::test_a_streaming_session": "enable_streaming_session",
    "server/test_routes.py::test_top_and_chosen_logprobs": "enable_fp32_lm_head",
    "server/test_routes.py::test_embeddings": "is_embedding",
    "server/test_routes.py::test_hidden_states": (
        "enable_return_hidden_states return_hidden_states_mode"
    ),
    "server/test_limits.py::test_prompts_around_the_context_length": (
        "context_length allow_auto_truncate"
    ),
    "server/test_parallel.py::test_matches_the_reference": "tp_size pp_size",
    "server/test_parallel.py::test_both_replicas_answer": "dp_size",
    "server/test_disaggregation.py::test_transfers_in_a_private_network": """
        disaggregation_mode disaggregation_transfer_backend num_reserved_decode_tokens
    """,
    "gpu/test_parity.py::test_matches_the_reference": "attention_backend",
    "gpu/test_parity.py::test_padded_batches_replay_graphs": """
        cuda_graph_config cuda_graph_backend_decode cuda_graph_backend_prefill cuda_graph_bs_decode
        cuda_graph_bs_prefill cuda_graph_max_bs_decode cuda_graph_max_bs_prefill disable_cuda_graph
        disable_decode_cuda_graph disable_prefill_cuda_graph
    """,
    "gpu/test_deterministic.py::test_bit_identical": "enable_deterministic_inference",
    "gpu/test_fp8.py::test_matches_the_quantised_reference_and_not_a_swap": (
        "quantization kv_cache_dtype"
    ),
    "gpu/test_host_cache.py::test_an_evicted_prefix_comes_back": (
        "enable_hierarchical_cache hicache_size hicache_ratio hicache_host_memory_fraction"
    ),
}

# These act on tokens, text, logits or processes, in code that our model and backends leave as is.
INDEPENDENT = {
    "finding and reading the checkpoint": """
        revision download_dir model_checksum model_config_parser json_model_override_args
        model_loader_extra_config weight_loader_* delete_ckpt_after_loading decrypted_config_file
        checkpoint_engine_wait_weights_before_ready weight_version enable_prefill_weight_versions
    """,
    "tokenizing, templates and parsers": """
        tokenizer_* detokenizer_worker_num skip_tokenizer_init *_batch_tokenizer
        dynamic_batch_tokenizer_* *_tokenizer_batch_* *_template hf_chat_template_name
        default_chat_template_kwargs reasoning_parser tool_* enable_strict_thinking
    """,
    "the HTTP server": """
        host port fastapi_root_path ssl_* enable_ssl_refresh enable_http2 http2_* api_key
        admin_api_key enable_http_worker_reuseport served_model_name skip_server_warmup warmups
        file_storage_path enable_response_store enable_cache_report return_input_ids
        return_output_ids stream_* incremental_streaming_output batch_notify_size
    """,
    "sampling and pooling, after the last row is picked": """
        sampling_* preferred_sampling_params random_seed grammar_backend constrained_json_*
        disable_outlines_disk_cache enable_custom_logit_processor enable_watermark watermark_*
        disable_normalize_embedding
    """,
    "the order and admission of requests, counted in tokens": """
        schedule_* *priority* retraction_policy radix_eviction_policy* strip_thinking_cache
        max_queued_requests max_running_requests_cap prefill_max_requests min_free_slots_delay
        enable_prefill_delayer prefill_delayer_* prefill_decode_interval* *uniboost*
        shortest_prefill_aging_factor num_continuous_decode_steps scheduler_recv_interval
        load_balance_method pp_max_micro_batch_size pp_async_batch_depth
    """,
    "the ports and queues of disaggregation, and its copies of whole slots": """
        disaggregation_bootstrap_port disaggregation_ib_device disaggregation_decode_extra_slots
        disaggregation_decode_polling_interval disaggregation_decode_first_token_stream
        disaggregation_max_top_logprobs_num disaggregation_decode_retraction_backup
    """,
    "which batches replay a graph": """
        disable_cuda_graph_padding cuda_graph_max_seq_len_prefill enable_cudagraph_gc
    """,
    "processes and their connections": """
        nnodes node_rank nccl_port dist_* base_gpu_id gpu_id_step numa_node gated_launch_port
        *watchdog_timeout sleep_on_idle custom_sigquit_handler gc_* enable_p2p_check pre_warm_nccl
        disable_custom_all_reduce enable_nccl_nvls enable_mscclpp enable_torch_symm_mem
    """,
    "logs, metrics and traces": """
        log_* uvicorn_* decode_log_interval show_time_cost crash_dump_folder enable_metrics*
        extra_metric_labels bucket_* *_buckets export_metrics_* *forward_pass_metrics* stat_loggers
        enable_request_time_stats_logging load_snapshot_publish_interval load_publish_endpoint
        kv_events_config enable_trace trace_modules otlp_* enable_profile_cuda_graph
        enable_layerwise_nvtx_marker
    """,
}

# Nothing reads these while the flags above are refused.
INERT = {
    "settings of a refused feature": """
        *lora* speculative_* decoupled_spec_* spec_trace_dir enable_multi_layer_eagle
        decrypted_draft_config_file *aux_hidden_state* dllm_* pdmux_config_path sm_group_num
        tbo_* dcp_* cp_* *prefill_cp_mode enable_cp_tp_group_sharing layernorm_sp_min_tokens
        enable_dp_attention_local_control_broadcast enable_tp_lm_head_all_to_all
        disable_attn_tp_gather *disable_*_allreduce_fusion* modelopt_* *torch_compile_*
        cuda_graph_tc_compiler cuda_graph_persistence_config kv_canary_* lmcache_* flexkv_*
        hicache_storage_* unified_cache_external_linker_* offload_* *weights_cpu_backup
        weight_cache_* remote_instance_* engine_info_bootstrap_port grpc_* smg_* sidecar*
        debug_tensor_dump_layers prefill_kv_cache_dequant_dtype fp4_gemm_runner_backend
        mlx_* quantize_and_serve disaggregation_decode_radix_cache_prompt_only
        *flashinfer_autotune*
    """,
    "mixtures of experts": """
        *moe* *expert* ep_* *_ep_* eplb_* deepep_* fuseep_mode kt_* mooncake_ib_device
        flashinfer_a2a_dispatch_type
    """,
    "other kinds of attention": """
        *mamba* linear_* enable_linear_* hybrid_cache_checkpoints_level *swa* *dsa* dsv4_* *indexer*
        *mla* c128_page_size hisparse_config decode_state_free_radix_default enable_scattered_sconv
        disable_chunked_prefix_cache cuda_graph_prefill_max_context
    """,
    "other models' layers": """
        inkling2_* *engram_config ple_* enable_fused_qk_norm_rope boundary_reduction
    """,
    "images and audio": """
        mm_* *_mm_* *media* *image_processor* asr_* encoder_* enable_adaptive_dispatch_to_encoder
        disable_multimodal language_model_only enable_token_space_processor
        enable_precise_embedding_interpolation uocr_*
    """,
}
