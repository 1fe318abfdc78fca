"""The flags that nothing reads, for this model and while the refused flags are off."""

INERT = {
    "settings of sglang's LoRA kernels and loader, which ours replace": """
        lora_backend lora_strict_loading lora_use_virtual_experts max_lora_chunk_size
    """,
    "settings of a refused feature": """
        aux_hidden_state_capture cp_kv_layout cp_strategy cuda_graph_persistence_config
        cuda_graph_tc_compiler dcp_comm_backend dcp_replicate_q_proj debug_tensor_dump_layers
        decoupled_spec_bind_endpoint decoupled_spec_connect_endpoints decoupled_spec_rank
        decrypted_draft_config_file
        disable_aiter_allreduce_fusion_in_decode disable_aiter_allreduce_fusion_in_prefill
        disable_attn_tp_gather disable_flashinfer_autotune
        disaggregation_decode_radix_cache_prompt_only dllm_algorithm_config dllm_fdfo
        dsa_prefill_cp_mode enable_cp_tp_group_sharing enable_dp_attention_local_control_broadcast
        enable_draft_weights_cpu_backup enable_lora_overlap_loading enable_multi_layer_eagle
        enable_torch_compile_debug_mode enable_tp_lm_head_all_to_all
        enforce_disable_flashinfer_allreduce_fusion engine_info_bootstrap_port
        experts_shared_outer_loras flashinfer_autotune_skip_ops flexkv_config_file
        fp4_gemm_runner_backend grpc_response_timeout_secs grpc_worker_threads
        hicache_storage_head_partition hicache_storage_layer_partition
        kv_canary_real_data kv_canary_sweep_interval layernorm_sp_min_tokens lmcache_config_file
        mlx_enable_sampling
        modelopt_checkpoint_save_path modelopt_export_path offload_mode offload_num_in_group
        offload_prefetch_step pdmux_config_path prefill_cp_mode prefill_kv_cache_dequant_dtype
        quantize_and_serve remote_instance_weight_loader_backend
        remote_instance_weight_loader_seed_instance_ip
        remote_instance_weight_loader_seed_instance_service_port
        remote_instance_weight_loader_send_weights_group_ports return_aux_hidden_state_layer_ids
        sidecar sidecar_args sm_group_num smg_http_sidecar_port spec_trace_dir
        speculative_accept_threshold_acc speculative_accept_threshold_single speculative_adaptive
        speculative_adaptive_config speculative_attention_mode speculative_boundary_reduction
        speculative_dflash_block_size speculative_dflash_draft_kv_ring speculative_dfly_block_size
        speculative_domino_candidate_pool_size speculative_draft_attention_backend
        speculative_draft_kv_cache_dtype
        speculative_draft_model_quantization speculative_draft_model_revision
        speculative_draft_sink_size speculative_draft_window_size speculative_dsa_topk_backend
        speculative_dspark_align_verify_tokens_to_graph_tier speculative_dspark_block_size
        speculative_dspark_confidence_sts_path speculative_dspark_lm_head_dtype
        speculative_dspark_sps_table_path
        speculative_enable_w4a4_mxfp4_megamoe speculative_moe_a2a_backend
        speculative_moe_runner_backend speculative_ngram_capacity
        speculative_ngram_external_corpus_max_tokens speculative_ngram_external_corpus_path
        speculative_ngram_external_sam_budget speculative_ngram_match_type
        speculative_ngram_max_trie_depth
        speculative_ngram_min_bfs_breadth
        speculative_skip_dp_mlp_sync speculative_token_map speculative_use_block_verification
        speculative_use_rejection_sampling tbo_token_distribution_threshold torch_compile_max_bs
        unified_cache_external_linker_backend unified_cache_external_linker_config uno_lora_path
        weight_cache_socket weight_cache_timeout weight_cache_transport
    """,
    "mixtures of experts": """
        deepep_config deepep_dispatcher_output_dtype deepep_mode deepep_v2_mode
        disable_flashinfer_cutlass_moe_fp4_allgather disable_shared_experts_fusion
        elastic_ep_initial_size elastic_ep_rejoin elastic_ep_retiree_lifecycle
        elastic_ep_reuse_cuda_graph elastic_ep_scale_timeout enable_fused_moe_sum_all_reduce
        enable_megamoe_for_layernorm_sp enable_shared_experts_attn_tp enable_w4a4_mxfp4_megamoe
        enforce_shared_experts_fusion ep_dispatch_algorithm ep_join_rank_offset
        ep_num_redundant_experts eplb_algorithm eplb_min_rebalancing_utilization_threshold
        eplb_rebalance_layers_per_chunk eplb_rebalance_num_iterations
        expert_distribution_recorder_buffer_size flashinfer_a2a_dispatch_type
        flashinfer_mxfp4_moe_precision fuseep_mode init_expert_location kt_cpuinfer
        kt_max_deferred_experts_per_token kt_method kt_num_gpu_experts kt_threadpool_count
        max_ep_size moe_ascend_ops_config moe_runner_backend mooncake_ib_device
        paged_experts_enable_disk paged_experts_host_memory_gb paged_experts_num_resident
        shared_experts_dwdp_size shared_experts_tp_size
    """,
    "other kinds of attention": """
        c128_page_size cuda_graph_prefill_max_context decode_state_free_radix_default
        disable_chunked_prefix_cache disable_mamba_decode_tracking
        dsa_decode_backend dsa_paged_mqa_logits_backend dsa_prefill_backend dsa_topk_backend
        dsa_triton_union dsv4_attn_backend dsv4_prefill_backend enable_decoder_swa_bounded_replay
        enable_deepseek_v4_fp4_indexer enable_dsa_fp4_indexer enable_dsa_fused_indexer
        enable_encoder_swa_bounded_replay enable_flashindexer enable_flashmla_prefill_token_packing
        enable_fp4_indexer enable_int8_mamba_checkpoint enable_linear_replayssm
        enable_linear_replayssm_spec enable_linker_mla_dedup enable_mamba_cache_stochastic_rounding
        enable_scattered_sconv flashinfer_mla_disable_ragged hisparse_config
        hybrid_cache_checkpoints_level indexer_kv_cache_dtype int8_mamba_ckpt_size
        linear_attn_backend linear_attn_decode_backend linear_attn_prefill_backend
        linear_attn_verify_backend linear_replayssm_cache_len mamba_backend
        mamba_cache_philox_rounds mamba_full_memory_ratio mamba_max_states_per_path
        mamba_radix_cache_strategy mamba_ssm_dtype mamba_track_interval max_mamba_cache_size
        qsa_indexer_dtype swa_prefix_tails uses_mamba_radix_cache
    """,
    "other models' layers": """
        boundary_reduction enable_fused_qk_norm_rope engram_config hi_engram_config
        inkling2_loop_num_passes inkling2_loop_share_cache inkling2_tool_call_author_name_mode
        ple_offload_backend ple_offload_dir ple_offload_embedding
    """,
    "images and audio": """
        allow_local_media_files allow_private_media_hosts allowed_local_media_paths
        allowed_media_domains asr_max_buffer_seconds asr_max_concurrent_sessions
        disable_fast_image_processor disable_multimodal enable_adaptive_dispatch_to_encoder
        enable_broadcast_mm_inputs_process enable_mm_global_cache
        enable_precise_embedding_interpolation enable_prefix_mm_cache enable_token_space_processor
        encoder_bootstrap_port encoder_register_urls encoder_transfer_backend encoder_urls
        image_processor_backend keep_mm_feature_on_device language_model_only
        limit_mm_data_per_request media_url_max_file_size_mb media_url_timeout mm_attention_backend
        mm_enable_dp_encoder mm_feature_transport mm_global_cache_backend mm_io_worker_num
        mm_preprocess_cache_size_mb mm_process_config mm_processor_worker_num
        trust_mm_content_hashes uocr_doc_page_window uocr_doc_split uocr_max_page_tokens
    """,
}
