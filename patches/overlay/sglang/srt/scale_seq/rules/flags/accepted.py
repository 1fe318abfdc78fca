"""The flags that a Hidden Decoding server reads and takes."""

# A test against the reference covers the values that are not refused.
TESTED = """
allow_auto_truncate attention_backend chunked_prefill_size context_length cuda_graph_backend_decode
cuda_graph_backend_prefill cuda_graph_bs_decode cuda_graph_bs_prefill cuda_graph_config
cuda_graph_max_bs_decode cuda_graph_max_bs_prefill device disable_cuda_graph
disable_decode_cuda_graph disable_overlap_schedule disable_prefill_cuda_graph disable_radix_cache
disaggregation_mode disaggregation_transfer_backend dp_size dtype enable_deterministic_inference
enable_fp32_lm_head enable_hierarchical_cache enable_mixed_chunk enable_return_hidden_states
enable_streaming_session hicache_host_memory_fraction hicache_ratio hicache_size is_embedding
kv_cache_dtype max_prefill_tokens max_running_requests max_total_tokens mem_fraction_static
model_path num_reserved_decode_tokens page_size pp_size quantization return_hidden_states_mode
schedule_conservativeness tp_size trust_remote_code
speculative_algorithm speculative_draft_load_format speculative_draft_model_path
speculative_eagle_topk speculative_ngram_max_bfs_breadth speculative_num_draft_tokens
speculative_num_steps
enable_memory_saver enable_weights_cpu_backup
enable_lora lora_paths lora_target_modules max_device_loras max_host_loras max_loaded_loras
max_lora_rank max_loras_per_batch
disable_hybrid_swa_memory swa_full_tokens_ratio
hicache_storage_backend hicache_storage_backend_extra_config
"""

# These act on tokens, text, logits or processes, in code that our model and backends leave as is.
INDEPENDENT = {
    "finding and reading the checkpoint": """
        checkpoint_engine_wait_weights_before_ready decrypted_config_file delete_ckpt_after_loading
        download_dir enable_prefill_weight_versions json_model_override_args model_checksum
        model_config_parser model_loader_extra_config revision weight_loader_disable_mmap
        weight_loader_drop_cache_after_load weight_loader_prefetch_checkpoints
        weight_loader_prefetch_num_threads weight_version
    """,
    "tokenizing, templates and parsers": """
        chat_template completion_template default_chat_template_kwargs detokenizer_worker_num
        disable_tokenizer_batch_decode dynamic_batch_tokenizer_batch_size
        dynamic_batch_tokenizer_batch_timeout enable_dynamic_batch_tokenizer enable_strict_thinking
        enable_tokenizer_batch_encode hf_chat_template_name reasoning_parser skip_tokenizer_init
        tokenizer_backend tokenizer_metrics_allowed_custom_labels
        tokenizer_metrics_custom_labels_header tokenizer_mode tokenizer_path tokenizer_worker_num
        tool_call_parser tool_server trust_request_chat_template
    """,
    "the HTTP server": """
        admin_api_key api_key batch_notify_size enable_cache_report enable_http2
        enable_http_worker_reuseport enable_response_store enable_ssl_refresh fastapi_root_path
        file_storage_path host http2_initial_connection_window_size http2_max_concurrent_streams
        incremental_streaming_output port return_input_ids return_output_ids served_model_name
        skip_server_warmup ssl_ca_certs ssl_certfile ssl_keyfile ssl_keyfile_password
        stream_interval stream_response_default_include_usage warmups
    """,
    "sampling and pooling, after the last row is picked": """
        constrained_json_disable_any_whitespace constrained_json_max_whitespace_cnt
        constrained_json_whitespace_pattern disable_normalize_embedding disable_outlines_disk_cache
        enable_custom_logit_processor enable_watermark grammar_backend preferred_sampling_params
        random_seed sampling_backend sampling_defaults sampling_mask_max_tokens watermark_algorithm
        watermark_config watermark_context_history_size watermark_context_window
        watermark_default_enabled watermark_enforce_all watermark_key watermark_key_b watermark_keys
        watermark_max_probability watermark_mixing_probability watermark_ngram_len
        watermark_num_candidates watermark_skip_first_ngram_calls
    """,
    "the order and admission of requests, counted in tokens": """
        abort_on_priority_when_disabled default_priority_value disable_priority_preemption
        enable_prefill_delayer enable_priority_scheduling enable_uniboost_gamma_ada
        load_balance_method max_queued_requests max_running_requests_cap min_free_slots_delay
        num_continuous_decode_steps pp_async_batch_depth pp_max_micro_batch_size
        prefill_decode_interval prefill_decode_interval_min_bs prefill_delayer_fill_ratio
        prefill_delayer_forward_passes_buckets prefill_delayer_kv_high_watermark
        prefill_delayer_max_delay_ms prefill_delayer_max_delay_passes prefill_delayer_mode
        prefill_delayer_queue_min_ratio prefill_delayer_stall_ticks
        prefill_delayer_token_usage_low_watermark prefill_delayer_ttft_ticks
        prefill_delayer_wait_seconds_buckets prefill_max_requests
        priority_scheduling_preemption_threshold radix_eviction_policy radix_eviction_policy_config
        retraction_policy schedule_low_priority_values_first schedule_policy scheduler_recv_interval
        shortest_prefill_aging_factor strip_thinking_cache uniboost_gamma
    """,
    "which adapter gives up its slot": """
        device_lora_eviction_policy lora_drain_wait_threshold lora_eviction_policy
    """,
    "the ports and queues of disaggregation, and its copies of whole slots": """
        disaggregation_bootstrap_port disaggregation_decode_extra_slots
        disaggregation_decode_first_token_stream disaggregation_decode_polling_interval
        disaggregation_decode_retraction_backup disaggregation_ib_device
        disaggregation_max_top_logprobs_num
    """,
    "how long a request waits for stored pages": """
        hicache_storage_prefetch_policy hicache_storage_prefetch_retry_max_attempts
        hicache_storage_prefetch_retry_poll_interval
    """,
    "which batches replay a graph": """
        cuda_graph_max_seq_len_prefill disable_cuda_graph_padding enable_cudagraph_gc
    """,
    "processes and their connections": """
        base_gpu_id custom_sigquit_handler disable_custom_all_reduce dist_init_addr dist_timeout
        enable_mscclpp enable_nccl_nvls enable_p2p_check enable_torch_symm_mem gated_launch_port
        gc_freeze_on_idle_secs gc_threshold gc_warning_threshold_secs gpu_id_step nccl_port nnodes
        node_rank numa_node pre_warm_nccl sleep_on_idle soft_watchdog_timeout watchdog_timeout
    """,
    "logs, metrics and traces": """
        bucket_e2e_request_latency bucket_inter_token_latency bucket_time_to_first_token
        crash_dump_folder decode_log_interval enable_forward_pass_metrics
        enable_layerwise_nvtx_marker enable_metrics enable_metrics_for_all_schedulers
        enable_profile_cuda_graph enable_request_time_stats_logging enable_trace
        export_metrics_to_file export_metrics_to_file_dir extra_metric_labels
        forward_pass_metrics_ipc_name forward_pass_metrics_worker_id generation_tokens_buckets
        kv_events_config load_publish_endpoint load_snapshot_publish_interval log_level
        log_level_http log_requests log_requests_format log_requests_level log_requests_target
        log_schedule_decisions otlp_service_name otlp_traces_endpoint prompt_tokens_buckets
        show_time_cost stat_loggers trace_modules uvicorn_access_log_exclude_prefixes
    """,
}
