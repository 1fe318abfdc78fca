"""Every HTTP route and request field of the supported releases, and why it is safe."""

# A body that the route would accept on another model, and a word of our answer.
REFUSED_ROUTES = {
    "/checkpoint/prepare": ({}, "stop the server"),
    "/checkpoint/restore": ({}, "stop the server"),
    "/start_expert_distribution_record": ({}, "no experts"),
    "/stop_expert_distribution_record": ({}, "no experts"),
    "/dump_expert_distribution_record": ({}, "no experts"),
    "/send_weights_to_remote_instance": (
        {"master_address": "127.0.0.1", "ports": "0"},
        "from the checkpoint",
    ),
    "/init_weights_send_group_for_remote_instance": (
        {"master_address": "127.0.0.1", "ports": "0", "group_rank": 0, "world_size": 1},
        "from the checkpoint",
    ),
    # sglang declines these itself, as their flags are refused or not given.
    "/load_lora_adapter": ({"lora_name": "a", "lora_path": "a"}, "LoRA"),
    "/unload_lora_adapter": ({"lora_name": "a"}, "LoRA"),
    "/add_external_corpus": ({"corpus_id": "a", "documents": ["a"]}, "speculative"),
    "/remove_external_corpus": ({"corpus_id": "a"}, "speculative"),
}

TESTED_ROUTES = {
    "parity/test_parity.py::test_matches_the_reference": "/generate /flush_cache /v1/loads",
    "api/test_clients.py::test_completion": "/v1/completions",
    "api/test_clients.py::test_chat": "/v1/chat/completions",
    "api/test_ordinary.py::test_responses": "/v1/responses",
    "api/test_ordinary.py::test_messages": "/v1/messages /v1/messages/count_tokens",
    "api/test_ordinary.py::test_ollama": "/api/chat /api/generate",
    "api/test_ordinary.py::test_tokenizing": "/v1/tokenize /v1/detokenize",
    "api/test_ordinary.py::test_the_server_reports_n_and_its_longest_request": (
        "/server_info /v1/models /v1/models/{model:path}"
    ),
    "api/test_routes.py::test_score": "/v1/score",
    "api/test_routes.py::test_embeddings": "/encode /v1/embeddings",
    "api/test_routes.py::test_routes_of_another_kind_of_server": "/v1/rerank",
    "models/test_rewards.py::test_the_server_gives_the_references_scores": "/classify /v1/classify",
    "api/test_routes.py::test_a_session_branches": "/open_session /close_session",
    "api/test_routes.py::test_pausing": "/pause_generation /continue_generation /slow_down",
    "api/test_routes.py::test_weights_are_read_by_their_checkpoint_names": ("/get_weights_by_name"),
    "api/test_routes.py::test_the_engine_is_guarded_too": "/hicache/storage-backend",
    "storage/test_stored_pages.py::test_clearing_deletes_only_pages": (
        "/hicache/storage-backend/clear"
    ),
    "soak/test_soak.py::test_short_soak": "/abort_request",
    "weights/test_updates.py::test_update_changes_all_weights_and_drops_the_cache": """
        /update_weights_from_disk /update_weights_from_tensor /update_weights_from_distributed
        /init_weights_update_group /destroy_weights_update_group /begin_weight_update
        /end_weight_update
    """,
    "weights/test_rollout.py::test_the_steps_of_verl_and_slime": (
        "/release_memory_occupation /resume_memory_occupation /weights_checker"
    ),
    "lora/test_loading.py::test_an_adapter_from_tensors": "/load_lora_adapter_from_tensors",
    "weights/test_rollout_gpu.py::test_the_checkpoint_engine": "/update_weights_from_ipc",
}

OTHER_ROUTES = {
    "another spelling of generating, scoring or embedding": """
        /invocations /vertex_generate /v1/decisions /v1/systemone /v2/embed /health /health_generate
    """,
    "an older spelling of clearing the stored pages": "/clear_hicache_storage_backend",
    "text alone": """
        /tokenize /detokenize /parse_function_call /separate_reasoning /v1/responses/{response_id}
        /v1/responses/{response_id}/cancel
    """,
    "reports and logs": """
        / /ping /ready /docs /docs/oauth2-redirect /redoc /openapi.json /api/show /api/tags
        /model_info /get_model_info /get_server_info /get_load /weight_version /get_weight_version
        /update_weight_version /configure_logging /set_trace_level /set_internal_state /freeze_gc
        /start_profile /stop_profile
    """,
    "the rest of a refused feature": """
        /list_external_corpora
        /get_hicache_l3_cache_layout /unified-cache/external-linker /plugin_weight_update
        /remote_instance_transfer_engine_info /get_remote_instance_transfer_engine_info
        /checkpoint/status /pd_role_switch /scale_elastic_ep /is_scaling_elastic_ep
        /v1/audio/transcriptions /v1/realtime
    """,
}

# A value for each, and the route that takes it.
REFUSED_FIELDS = {
    "/generate": {
        "positional_embed_overrides": {"positions": [0]},
        "image_data": "data:image/png;base64,",
        "video_data": "data:video/mp4;base64,",
        "audio_data": "data:audio/wav;base64,",
        "lora_path": "adapter",
        "lora_id": "adapter",
        "return_routed_experts": True,
        "return_indexer_topk": True,
        "multi_item_delimiter_indices": [0],
        "token_indices_to_pool": [0],
        "decision_layout": [1, 1],
        "bidir_prefix_len": 1,
    },
    "/encode": {
        "embed_overrides": [[0.0] * 128],
        "return_pooled_hidden_states": True,
        "is_cross_encoder_request": True,
    },
}

TESTED_FIELDS = {
    "parity/test_parity.py::test_matches_the_reference": """
        input_ids sampling_params max_new_tokens return_logprob logprob_start_len
    """,
    "api/test_clients.py::test_chat": "text",
    "parity/test_parity.py::test_input_embeds": "input_embeds",
    "api/test_routes.py::test_top_and_chosen_logprobs": "top_logprobs_num token_ids_logprob n",
    "api/test_hidden_states.py::test_across_a_retraction": "return_hidden_states",
    "api/test_routes.py::test_a_session_branches": "session_params",
    "api/test_mistakes.py::test_a_bad_value_is_named": "beam_width is_normalized",
    "api/test_ordinary.py::test_stop_ids_of_another_model_are_ignored": "stop_token_ids",
    "api/test_grammar_exhausted.py::test_a_grammar_that_ends_before_min_new_tokens": (
        "regex min_new_tokens"
    ),
}

OTHER_FIELDS = {
    "sampling and stopping, after the last row is picked": """
        temperature top_p top_k min_p frequency_penalty presence_penalty repetition_penalty stop
        stop_regex ignore_eos no_stop_trim json_schema ebnf ebnf_full_assistant structural_tag
        logit_bias sampling_seed custom_params watermark custom_logit_processor require_reasoning
        max_thinking_tokens return_sampling_mask sampling_logprobs_mode token_ids_logprob_rows
        return_entropy
    """,
    "sglang's own notes on the stops, which a client may not set": """
        stop_strs stop_str_max_len stop_regex_strs stop_regex_max_len
    """,
    "the form of the text and of the answer": """
        stream stream_interval skip_special_tokens spaces_between_special_tokens
        return_text_in_logprobs return_flat_raw_top_logprobs return_flat_raw_top_logprobs_b64
        return_flat_raw_output_top_logprobs return_flat_raw_sampling_mask
        return_flat_raw_sampling_mask_b64 return_bytes return_prompt_token_ids background dimensions
        encoding_format embedding_add_special_tokens embedding_max_tokens embedding_truncate
    """,
    "identity, routing and logs": """
        rid session_id conversation_id extra_key cache_salt priority routing_key routed_dp_rank
        data_parallel_rank
        disagg_prefill_dp_rank bootstrap_host bootstrap_port bootstrap_room bootstrap_pair_key
        decode_tp_size http_worker_ipc log_metrics no_logs custom_labels external_trace_header
        received_time
    """,
    "settings of a refused field or flag": """
        mm_hashes mm_content_hashes mm_data_mooncake mm_processor_kwargs mm_routing_labels
        need_wait_for_mm_inputs modalities use_audio_in_video video_config images_config
        min_dynamic_patch max_dynamic_patch image_max_dynamic_patch video_max_dynamic_patch
        num_items_assigned encoder_handoff encoder_urls embed_override_token_id
        routed_experts_start_len kv_hints
    """,
}
