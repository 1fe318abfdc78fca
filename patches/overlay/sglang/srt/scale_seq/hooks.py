"""Every hook that a Hidden Decoding server puts on sglang. `joint.py` installs them.

`scale-seq rebase` runs this file alone, so it imports only the standard library.
"""

from __future__ import annotations

from typing import Literal, NamedTuple


class Hook(NamedTuple):
    """Our function gets the target's arguments in order, as many as it has parameters for.

    Before and after, its result is dropped. Around, it first gets `proceed`, which calls the
    target with the same arguments but for those given by name, and its result is the target's.
    """

    target: str  # module:name, where it is defined
    kind: Literal["before", "after", "around"]
    function: str  # module:name, under sglang.srt.scale_seq
    releases: dict[str, str]  # the target's parameters, for each range of releases
    reason: str


_TOKENIZER = "sglang.srt.managers.tokenizer_manager:TokenizerManager"
_SCHEDULER = "sglang.srt.managers.scheduler:Scheduler"
_EXECUTOR = "sglang.srt.model_executor"
_TRANSFER = "sglang.srt.disaggregation.common.conn"

_MODEL = (
    Hook(
        f"{_EXECUTOR}.model_runner_components.attention_backend_setup"
        ":_build_full_attention_backend_from_str",
        "around",
        "attention.choice:create_backend",
        {"": "*, model_runner, backend_str, init_new_workspace"},
        "A backend is chosen by name alone, and the stock one reads a wide slot as one row.",
    ),
    Hook(
        "sglang.srt.model_loader.loader:_get_quantization_config",
        "around",
        "quantised.methods:choose",
        {"<0.5.18": "model_config, load_config", ">=1.0.1": "model_config, load_config"},
        "Our rules, not sglang's, say which modules of a checkpoint are quantised, and how.",
    ),
    Hook(
        "sglang.srt.configs.update_config:adjust_config_with_unaligned_cpu_tp",
        "around",
        "config:leave_unpadded",
        {"": "model_config, load_config, tp_size"},
        "On a CPU, sglang pads the heads and the MLP, and the checkpoint would no longer fit.",
    ),
    Hook(
        f"{_EXECUTOR}.model_runner:ModelRunner._decode_cuda_graph_runner_cls",
        "around",
        "compat.graphs:runner_class",
        {"<1.0.1": "self"},
        "One graph that always cascaded would slow the batches that share nothing.",
    ),
    Hook(
        f"{_EXECUTOR}.runner.prefill_cuda_graph_runner:PrefillCudaGraphRunner._zero_padded_tail",
        "around",
        "attention.choice:zeroes_padding",
        {">=1.0.1": "self"},
        "We store the K and V of padding, so its NaN would reach the dummy page.",
    ),
)

_REQUESTS = (
    Hook(
        f"{_TOKENIZER}.generate_request",
        "before",
        "serving.request_fields:check_fields",
        {"": "self, obj, request"},
        "Some fields cannot be served, and sglang takes the shape of a batch on trust.",
    ),
    Hook(
        f"{_TOKENIZER}._validate_one_request",
        "before",
        "serving.admission:check_request",
        {
            "<1.0.1": "self, obj, input_ids",
            ">=1.0.1": "self, obj, input_ids, *, is_multimodal, token_type_ids",
        },
        "Only here can a request get HTTP 400 before it is queued.",
    ),
    Hook(
        f"{_TOKENIZER}._validate_one_request",
        "before",
        "serving.admission:cut_output_to_pool",
        {">=1.0.1": "self, obj, input_ids, *, is_multimodal, token_type_ids"},
        "sglang refuses a max_new_tokens above the pool, which is often below a client's default.",
    ),
    Hook(
        f"{_TOKENIZER}._dispatch_to_scheduler",
        "before",
        "serving.controls:check_control",
        {"": "self, obj"},
        "Some control messages would end the scheduler.",
    ),
    Hook(
        "sglang.srt.entrypoints.engine:Engine.collective_rpc",
        "before",
        "serving.controls:check_rpc",
        {"": "self, method, **kwargs"},
        "A saved model would have fused tensors, which we cannot load.",
    ),
)

_RESULTS = (
    "sglang.srt.managers.scheduler_components.batch_result_processor:SchedulerBatchResultProcessor"
)

_ANSWERS = (
    Hook(
        f"{_TOKENIZER}._should_use_batch_tokenization",
        "around",
        "serving.request_fields:checks_batch_first",
        {"": "self, batch_size, requests"},
        "The first texts of a batch would be running by the time a later one is refused.",
    ),
    Hook(
        f"{_TOKENIZER}.configure_logging",
        "before",
        "serving.settings:check_logging",
        {"": "self, obj"},
        "sglang changes each setting before it looks at the next.",
    ),
    Hook(
        "sglang.srt.managers.schedule_batch:Req._compute_max_prefix_len",
        "around",
        "serving.hidden_states:longest_reuse",
        {"<1.0.1": "self, input_len"},
        "The cache holds no hidden states, so those of a reused prefix would be missing.",
    ),
    Hook(
        "sglang.srt.managers.req:Req._compute_max_prefix_len",
        "around",
        "serving.hidden_states:longest_reuse",
        {">=1.0.1": "self, input_len"},
        "As above, in its later module.",
    ),
    Hook(
        f"{_RESULTS}._append_prefill_hidden_states",
        "around",
        "serving.hidden_states:keep_each_once",
        {
            "": "self, *, req, logits_output, hidden_state_offset, capture_hidden_mode, "
            "extend_input_len, store"
        },
        "sglang keeps only a prompt's last chunk, and keeps it again after a retraction.",
    ),
    Hook(
        "sglang.srt.layers.sampler:Sampler._preprocess_logits",
        "before",
        "serving.dead_ends:open_dead_rows_of_sampler",
        {"<1.0.1": "self, logits, sampling_info"},
        "A row in which no token is allowed would be NaN, and end the server.",
    ),
    Hook(
        "sglang.srt.sampling.sampling_pipeline:_adjust_after_watermark",
        "before",
        "serving.dead_ends:open_dead_rows",
        {
            ">=1.0.1": "logits, sampling_info, *, logprob_logits, rows_per_request, "
            "uncommitted_output_ids"
        },
        "As above, where that step has left the sampler.",
    ),
    Hook(
        f"{_RESULTS}._apply_prefill_grammar",
        "around",
        "serving.dead_ends:fail_at_dead_end",
        {
            "<1.0.1": "self, *, req, next_token_id, already_advanced",
            ">=1.0.1": "self, *, req, next_token_id, advance",
        },
        "The request of such a row would get a wrong token, and no reason or HTTP 500.",
    ),
    Hook(
        f"{_RESULTS}._accept_grammar_tokens",
        "around",
        "serving.dead_ends:fail_at_dead_end",
        {"": "self, req, tokens"},
        "As above, while decoding.",
    ),
    Hook(
        "sglang.srt.entrypoints.engine:Engine._set_startup_time",
        "before",
        "serving.reports:extend_handshake",
        {
            "<1.0.1": "tokenizer_manager, scheduler_init_result, startup_tic",
            ">=1.0.1": "set_startup_time, scheduler_init_result, startup_tic",
        },
        "The schedulers have just reported what /server_info will show.",
    ),
    Hook(
        f"{_TOKENIZER}.set_startup_time",
        "before",
        "serving.reports:report_longest_request",
        {"": "self, startup_time"},
        "/v1/models would give the context length, where the pool is often smaller.",
    ),
)

_SCHEDULING = (
    Hook(
        f"{_SCHEDULER}.init_deterministic_inference_config",
        "after",
        "serving.admission:fit_scheduler",
        {"": "self"},
        "Only the scheduler knows the pool, which bounds the longest prompt.",
    ),
)

_ADDER = "sglang.srt.managers.schedule_policy:PrefillAdder"
_LATER_ADDER = "sglang.srt.managers.scheduler_components.prefill_admission:PrefillAdder"

_TURNS = (
    Hook(
        f"{_SCHEDULER}.get_new_batch_prefill",
        "around",
        "turns.order:decode_first",
        {"": "self, running_batch"},
        "sglang prefills all that waits before it decodes again.",
    ),
    Hook(
        f"{_ADDER}.add_one_req",
        "before",
        "turns.chunks:shorten",
        {"<1.0.1": "self, req, has_chunked_req, truncation_align_size"},
        "Only here is it known how much of a prompt is cached.",
    ),
    Hook(
        f"{_LATER_ADDER}.add_one_req",
        "before",
        "turns.chunks:shorten",
        {">=1.0.1": "self, req, has_chunked_req, truncation_align_size"},
        "As above, in its later module.",
    ),
    Hook(
        f"{_ADDER}.add_chunked_req",
        "before",
        "turns.chunks:shorten",
        {"<1.0.1": "self, req"},
        "Chunks of one length take longer as the context grows.",
    ),
    Hook(
        f"{_LATER_ADDER}.add_chunked_req",
        "before",
        "turns.chunks:shorten",
        {">=1.0.1": "self, req, truncation_align_size"},
        "As above, in its later module.",
    ),
    Hook(
        f"{_SCHEDULER}.is_disable_overlap_for_batch",
        "around",
        "turns.delivery:before_batch",
        {"<1.0.1": "self, batch, last_batch"},
        "A step's tokens wait for the next launch, which may last as long as its prefill.",
    ),
    Hook(
        f"{_SCHEDULER}.should_process_last_batch_early",
        "around",
        "turns.delivery:before_chunk",
        {">=1.0.1": "self, last_batch"},
        "As above, where it is asked before the next batch is known.",
    ),
)

_UPDATES = (
    Hook(
        f"{_EXECUTOR}.model_runner:ModelRunner.init_weight_updater",
        "after",
        "updates.receiving:use_receiving_updater",
        {"<0.5.21": "self"},
        "sglang's updater copies as it reads, so a bad tensor leaves a mix of weights.",
    ),
    Hook(
        f"{_EXECUTOR}.model_runner:ModelRunner.init_weight_updater",
        "after",
        "updates.receiving:use_session_updater",
        {">=0.5.21": "self"},
        "As above, where updates come in a session.",
    ),
    Hook(
        "sglang.srt.managers.tp_worker:BaseTpWorker._deserialize_own_rank",
        "around",
        "updates.receiving:seal",
        {"<0.5.21": "self, serialized_named_tensors"},
        "A payload is unpickled outside any error handling, so a bad one ends the scheduler.",
    ),
    Hook(
        "sglang.srt.managers.tp_worker:BaseTpWorker.deserialize_own_rank",
        "around",
        "updates.receiving:seal",
        {">=0.5.21": "self, serialized_named_tensors"},
        "As above, under its later name.",
    ),
    Hook(
        f"{_SCHEDULER}.process_input_requests",
        "around",
        "updates.ordering:hold_until_idle",
        {"": "self, recv_reqs"},
        "An update that meets a request changes the weights and then cannot flush the cache.",
    ),
    Hook(
        f"{_TOKENIZER}._wait_for_model_update_from_disk",
        "around",
        "updates.ordering:one_at_a_time",
        {"": "self, obj"},
        "A paused server takes no lock, and two updates would share one reply.",
    ),
)

_MEMORY = "sglang.srt.managers.scheduler_components.weight_updater:SchedulerWeightUpdaterManager"
_ARRIVAL = {"<0.5.19": "self, recv_req", ">=0.5.19": "self, recv_req, *, mm_input_error"}
_ROLLOUT_CONTROL = {"<0.5.18": "self, recv_req", ">=1.0.1": "self, recv_req"}

_ROLLOUT = (
    Hook(
        f"{_SCHEDULER}.handle_generate_request",
        "around",
        "rollout.gate:admit",
        _ARRIVAL,
        "A request would run on released memory, or on weights that were never sent again.",
    ),
    Hook(
        f"{_SCHEDULER}.handle_embedding_request",
        "around",
        "rollout.gate:admit",
        _ARRIVAL,
        "As above, for embeddings.",
    ),
    Hook(
        f"{_SCHEDULER}.maybe_init_kv_release_gate",
        "after",
        "rollout.gate:hold_nothing",
        {">=1.0.1": "self"},
        "A request that waits for the pool would block the update that comes before the resume.",
    ),
    Hook(
        f"{_MEMORY}.get_weights_by_name",
        "around",
        "rollout.gate:read_if_held",
        _ROLLOUT_CONTROL,
        "Reading a released weight would end the scheduler.",
    ),
    Hook(
        f"{_MEMORY}.release_memory_occupation",
        "around",
        "rollout.memory:release",
        _ROLLOUT_CONTROL,
        "sglang does not note that the weights are gone.",
    ),
    Hook(
        "sglang.srt.utils.torch_memory_saver_adapter:_TorchMemorySaverAdapterReal.pause",
        "before",
        "rollout.memory:await_kernels",
        {"<0.5.18": "self, tag", ">=1.0.1": "self, tag"},
        "The saver unmaps memory under any kernel that still runs, as sglang's own copies may.",
    ),
    Hook(
        f"{_MEMORY}.resume_memory_occupation",
        "around",
        "rollout.memory:resume",
        _ROLLOUT_CONTROL,
        "A resumed pool holds whatever the trainer left there.",
    ),
    Hook(
        "sglang.srt.utils.torch_memory_saver_adapter:TorchMemorySaverAdapter.create",
        "around",
        "rollout.memory:saver_for_device",
        {"<0.5.18": "enable", ">=1.0.1": "enable"},
        "torch_memory_saver needs a GPU.",
    ),
    Hook(
        f"{_EXECUTOR}.model_runner:ModelRunner.check_weights",
        "around",
        "rollout.checker:check_all",
        {"<0.5.18": "self, action, allow_quant_error"},
        "sglang's checker would copy the tables, and scramble RoPE for good.",
    ),
    Hook(
        f"{_EXECUTOR}.model_runner:ModelRunner.check_weights",
        "around",
        "rollout.checker:check",
        {">=1.0.1": "self, action, allow_quant_error, skip_tensor_list, names, *, role"},
        "As above, where a request may choose tensors.",
    ),
)

_CONTROL = "sglang.srt.managers.tokenizer_control_mixin:TokenizerControlMixin"
_SESSION = "sglang.srt.session.session_controller:Session"
_NEW_TURN = "self, req, tokenizer, vocab_size, eos_token_ids"

_SESSIONS = (
    Hook(
        f"{_CONTROL}.open_session",
        "around",
        "sessions.fields:open_session",
        {"": "self, obj, request"},
        "A timeout is taken on trust, and only the scheduler knows which sessions stream.",
    ),
    Hook(
        f"{_CONTROL}.close_session",
        "before",
        "sessions.fields:close_session",
        {"": "self, obj, request"},
        "A closed session no longer streams.",
    ),
    Hook(
        f"{_TOKENIZER}.generate_request",
        "before",
        "sessions.fields:check_turn",
        {"": "self, obj, request"},
        "A turn without its session's id, or on another replica, would lack its history.",
    ),
    Hook(
        f"{_TOKENIZER}._handle_batch_request",
        "before",
        "sessions.fields:check_branches",
        {
            "<0.5.20": "self, obj, request",
            ">=0.5.20,<0.5.22": "self, obj, request, request_rids",
            ">=0.5.22": "self, obj, request, request_states",
        },
        "The first turn of a refused batch would stay in the history.",
    ),
    Hook(
        f"{_SCHEDULER}.handle_generate_request",
        "around",
        "sessions.arrival:receive",
        _ARRIVAL,
        "A refused turn would end the one in flight, and a truncated one never be admitted.",
    ),
    Hook(
        f"{_SESSION}.create_req",
        "around",
        "sessions.history:begin",
        {
            "<0.5.20": _NEW_TURN,
            ">=0.5.20,<0.5.23": f"{_NEW_TURN}, disagg_mode",
            ">=0.5.23,<1.0.1": f"{_NEW_TURN}, disagg_mode, req_factory",
            ">=1.0.1": f"{_NEW_TURN}, disagg_mode, req_factory, dllm_config",
        },
        "A turn changes its session before it is judged.",
    ),
    Hook(
        f"{_SCHEDULER}._add_request_to_queue",
        "around",
        "sessions.history:enqueue",
        {"": "self, req, is_retracted"},
        "A refused turn would stay in the history, as one token.",
    ),
    Hook(
        "sglang.srt.managers.scheduler_components.output_sender:SenderWrapper.send_output",
        "before",
        "sessions.history:note_abort",
        {"": "self, output, recv_obj"},
        "A session would wait for ever for a turn that was dropped from the queue.",
    ),
    Hook(
        f"{_SESSION}.finish_req",
        "around",
        "sessions.history:finish",
        {"": "self, req"},
        "A retracted turn would count as finished.",
    ),
    Hook(
        "sglang.srt.session.streaming_session:StreamingSession.try_cache_finished_req",
        "after",
        "sessions.held_kv:release_retracted",
        {"<0.5.21": "self, req, is_insert, **kwargs", ">=0.5.21": "self, req"},
        "Retracting a streaming turn would free nothing.",
    ),
    Hook(
        f"{_SCHEDULER}.on_idle",
        "before",
        "sessions.held_kv:end_stall",
        {"": "self"},
        "Requests would wait for ever for slots that streaming sessions hold.",
    ),
    Hook(
        f"{_SESSION}Controller.maybe_reap",
        "around",
        "sessions.expiry:reap_if_alone",
        {"": "self, now, interval"},
        "Ranks would close a session in different passes.",
    ),
    Hook(
        "sglang.srt.managers.scheduler_components.request_receiver"
        ":SchedulerRequestReceiver._pull_raw_reqs",
        "around",
        "sessions.expiry:add_closings",
        {"": "self"},
        "What the first rank adds here reaches every rank in the same pass.",
    ),
    Hook(
        "sglang.srt.managers.schedule_batch:Req.init_next_round_input",
        "before",
        "sessions.scoring:hide_start",
        {"<1.0.1": "self, tree_cache, cow_mamba"},
        "sglang ignores logprob_start_len in a streaming session.",
    ),
    Hook(
        "sglang.srt.managers.req:Req.init_next_round_input",
        "before",
        "sessions.scoring:hide_start",
        {">=1.0.1": "self, tree_cache, cow_mamba, *, defer_cow_slot"},
        "As above, in its later module.",
    ),
    Hook(
        "sglang.srt.managers.schedule_batch:Req._compute_max_prefix_len",
        "before",
        "sessions.scoring:restore_start",
        {"<1.0.1": "self, input_len"},
        "Here logprob_start_len bounds the prefix that is reused.",
    ),
    Hook(
        "sglang.srt.managers.req:Req._compute_max_prefix_len",
        "before",
        "sessions.scoring:restore_start",
        {">=1.0.1": "self, input_len"},
        "As above, in its later module.",
    ),
)

_EMBEDS = (
    Hook(
        f"{_TOKENIZER}._tokenize_one_request",
        "around",
        "embeds.prompts:tokenize",
        {"": "self, obj"},
        "sglang's path for input_embeds fails beside other prompts, and after a retraction.",
    ),
    Hook(
        f"{_TOKENIZER}._validate_one_request",
        "before",
        "embeds.prompts:check_key",
        {
            "<1.0.1": "self, obj, input_ids",
            ">=1.0.1": "self, obj, input_ids, *, is_multimodal, token_type_ids",
        },
        "A client's own key could be that of someone's embeddings.",
    ),
    Hook(
        "sglang.srt.managers.schedule_batch:Req.init_next_round_input",
        "around",
        "embeds.prompts:allow_reuse",
        {"<1.0.1": "self, tree_cache, cow_mamba"},
        "sglang reuses nothing for a request with overrides, not even for its own samples.",
    ),
    Hook(
        "sglang.srt.managers.req:Req.init_next_round_input",
        "around",
        "embeds.prompts:allow_reuse",
        {">=1.0.1": "self, tree_cache, cow_mamba, *, defer_cow_slot"},
        "As above, in its later module.",
    ),
)

_DISAGGREGATION = (
    Hook(
        f"{_TRANSFER}:CommonKVBootstrapServer._setup_routes",
        "after",
        "serving.pairing:publish_layout",
        {"": "self"},
        "A prefill server tells its peers only its page size and KV dtype.",
    ),
    Hook(
        f"{_TRANSFER}:CommonKVManager.try_ensure_parallel_info",
        "around",
        "serving.pairing:compare_layouts",
        {"": "self, bootstrap_addr"},
        "Here a decode server first learns of a prefill server.",
    ),
    Hook(
        f"{_TRANSFER}:CommonKVReceiver.init",
        "around",
        "serving.pairing:refuse_mismatch",
        {"": "self, prefill_dp_rank"},
        "Slots that are laid out differently would be copied without a word.",
    ),
    Hook(
        "sglang.srt.disaggregation.decode:DecodePreallocQueue._prealloc_required_tokens",
        "around",
        "serving.full_pool:cap_reserve",
        {"<1.0.1": "self, req"},
        "A long retracted request would wait for more spare slots than the pool has.",
    ),
    Hook(
        "sglang.srt.disaggregation.decode:DecodePreallocQueue._prealloc_required",
        "around",
        "serving.full_pool:cap_reserve",
        {">=1.0.1": "self, req"},
        "As above, under its later name.",
    ),
)


def _speculating(parameters: str, from_1_0_1: str | None = None) -> dict[str, str]:
    """The releases between these refuse speculation."""
    return {"==0.5.17": parameters, ">=1.0.1": from_1_0_1 or parameters}


_SPECULATION = (
    Hook(
        "sglang.srt.arg_groups.speculative_hook:_disable_overlap_schedule_for_cpu",
        "around",
        "speculation.scheduling:keep_overlap",
        _speculating("server_args"),
        "Our worker overlaps on a CPU too, so the CPU tests cover the GPU's schedule.",
    ),
    Hook(
        f"{_SCHEDULER}.init_model_worker",
        "before",
        "speculation.scheduling:hide_draft",
        {"==0.5.17": "self"},
        "The scheduler would look for the runner and the states of sglang's own draft worker.",
    ),
    Hook(
        f"{_SCHEDULER}.init_moe_gemm_config",
        "around",
        "speculation.scheduling:hide_draft_config",
        {">=1.0.1": "self"},
        "As above. From here it reads the draft's config too, and refuses a shorter context.",
    ),
    Hook(
        f"{_EXECUTOR}.model_runner:ModelRunner.init_spec_aux_hidden_state",
        "before",
        "speculation.scheduling:hide_draft",
        _speculating("self"),
        "The runner would price a draft's layers as wide ones, and ask the model for its states.",
    ),
    Hook(
        f"{_SCHEDULER}.maybe_init_draft_worker",
        "around",
        "speculation.scheduling:create_worker",
        _speculating("self"),
        "sglang's workers verify trees, which our attention cannot mask.",
    ),
    Hook(
        f"{_EXECUTOR}.pool_configurator:DefaultPoolConfigurator.__init__",
        "after",
        "speculation.scheduling:price_draft",
        _speculating("self, kvc"),
        "A draft model keeps one row of its own KV for each slot.",
    ),
    Hook(
        f"{_SCHEDULER}.init_model_worker",
        "after",
        "speculation.scheduling:leave_room",
        _speculating("self"),
        "A request that fills the pool would lack the slots for its last chain.",
    ),
    Hook(
        f"{_EXECUTOR}.model_runner_components.cuda_graph_setup:capture_decode_graph",
        "around",
        "speculation.scheduling:skip_graphs",
        _speculating("*, model_runner", "*, model_runner, prefill_runner"),
        "Our worker has its own decode graphs, with and without the draft.",
    ),
    Hook(
        f"{_SCHEDULER}.init_overlap",
        "after",
        "speculation.scheduling:never_wait",
        _speculating("self"),
        "The host would wait at every step for lengths that our worker does not read.",
    ),
    Hook(
        "sglang.srt.managers.schedule_batch:Req.update_finish_state",
        "around",
        "speculation.scheduling:finish_at_first_stop",
        {"==0.5.17": "self, new_accepted_len"},
        "Of two reasons to stop within one chain, sglang may take the later.",
    ),
    Hook(
        "sglang.srt.managers.req:Req.update_finish_state",
        "around",
        "speculation.scheduling:finish_at_first_stop",
        {">=1.0.1": "self, new_accepted_len"},
        "As above, in its later place.",
    ),
    Hook(
        f"{_TOKENIZER}.init_running_status",  # a tokenizer worker has its hooks by then
        "after",
        "speculation.scheduling:reserve_no_output",
        _speculating("self"),
        "sglang counts a chain of EAGLE3 against a request's length. Ours takes no output slots.",
    ),
    Hook(
        f"{_TOKENIZER}._validate_one_request",
        "before",
        "speculation.scheduling:check_request",
        _speculating(
            "self, obj, input_ids", "self, obj, input_ids, *, is_multimodal, token_type_ids"
        ),
        "Our worker returns no sampling masks.",
    ),
)

_WITH_LORA = ("==0.5.17", ">=1.0.1")

_LORA = (
    Hook(
        f"{_EXECUTOR}.model_runner:ModelRunner.init_lora_manager",
        "around",
        "lora.manager:create",
        dict.fromkeys(_WITH_LORA, "self"),
        "sglang's manager counts a token as one row, and applies some adapters in part.",
    ),
    Hook(
        f"{_EXECUTOR}.runner.decode_cuda_graph_runner:_should_record_nolora_graph",
        "around",
        "lora.manager:records_plain_graphs",
        {">=1.0.1": "model_runner, explicitly_requested"},
        "A batch without adapters would pay for their products.",
    ),
    Hook(
        "sglang.srt.managers.tp_worker:BaseTpWorker.load_lora_adapter_from_tensors",
        "around",
        "lora.payloads:load",
        dict.fromkeys(_WITH_LORA, "self, recv_req"),
        "A bad payload or checksum would end the scheduler.",
    ),
    Hook(
        f"{_TOKENIZER}.init_lora",
        "after",
        "lora.requests:use_registry",
        dict.fromkeys(_WITH_LORA, "self"),
        "sglang miscounts an adapter's requests, and an unload then waits for ever.",
    ),
    Hook(
        f"{_TOKENIZER}.generate_request",
        "around",
        "lora.requests:hold_adapters",
        dict.fromkeys(_WITH_LORA, "self, obj, request"),
        "Only here does every request begin and end, and some routes drop its adapter.",
    ),
)

_WINDOW_POOLS = "self, *, full_max_total_num_tokens, swa_max_total_num_tokens, mha_pool_class"

_WINDOWS = (
    Hook(
        f"{_EXECUTOR}.pool_configurator:create_memory_pool_configurator",
        "around",
        "windows.pools:size_pools",
        {"==0.5.17": "kvc", ">=1.0.1": "kvc"},
        "sglang prices a slot as one row, and may leave the window pool too small for a request.",
    ),
    Hook(
        "sglang.srt.mem_cache.kv_cache_configurator:KVCacheConfigurator._build_hybrid_swa_kv_pool",
        "around",
        "windows.pools:build_wide",
        {"==0.5.17": _WINDOW_POOLS, ">=1.0.1": f"{_WINDOW_POOLS}, hybrid_pool_class"},
        "A slot of either pool must hold all the rows of its token.",
    ),
    Hook(
        "sglang.srt.managers.schedule_batch:ScheduleBatch.maybe_evict_swa",
        "after",
        "windows.scheduling:free_overdue",
        {"==0.5.17": "self"},
        "A long turn of a streaming session would fill the window pool, and wait for ever.",
    ),
    Hook(
        "sglang.srt.managers.schedule_policy:PrefillAdder._swa_chunk_cap",
        "around",
        "windows.scheduling:wait_for_whole_chunk",
        {"==0.5.17": "self, max_new_tokens, swa_host_hit_length"},
        "A shortened chunk leaves room for a second, and the scheduler keeps track of only one.",
    ),
)

_HOST_COPIES = "sglang.srt.managers.cache_controller:HiCacheController"

_HOST_CACHE = (
    Hook(
        f"{_SCHEDULER}.run_event_loop",
        "before",
        "serving.host_cache:attach",
        {"<0.5.23": "self"},
        "Only the scheduler knows the stream of the forward passes.",
    ),
    Hook(
        f"{_HOST_COPIES}.start_writing",
        "before",
        "serving.host_cache:before_writing",
        {"<0.5.23": "self"},
        "The host would get a page without its last token's KV.",
    ),
    Hook(
        f"{_HOST_COPIES}.start_loading",
        "before",
        "serving.host_cache:before_loading",
        {"<0.5.19": "self"},
        "A finished request's last step would write into the loaded page.",
    ),
)

_STORAGE = (
    Hook(
        "sglang.srt.mem_cache.storage.backend_factory:StorageBackendFactory.create_backend",
        "around",
        "storage.files:create",
        _speculating("cls, backend_name, storage_config, mem_pool_host, **kwargs"),
        "sglang's files are named by the model's path, and their content is taken on trust.",
    ),
    Hook(
        "sglang.srt.mem_cache.utils:get_hash_str",
        "around",
        "storage.keys:hash_pages",
        _speculating("token_ids, prior_hash, page_size"),
        "The first request would wait for a compiler, and 0.5.17 leaves out a request's key.",
    ),
    Hook(
        f"{_SCHEDULER}.init_deterministic_inference_config",
        "after",
        "storage.guard:begin",
        _speculating("self"),
        "Only the scheduler has both the weights and the storage.",
    ),
    Hook(
        f"{_SCHEDULER}.flush_cache",
        "around",
        "storage.guard:begin_if_flushed",
        _speculating("self, empty_cache", "self, empty_cache, *, pp_all_idle"),
        "From here on, no cached KV is of older weights.",
    ),
    Hook(
        f"{_SCHEDULER}._prefetch_kvcache",
        "around",
        "storage.guard:admit",
        _speculating("self, req", "self, req, storage_hit_end"),
        "A request would find the pages of other weights, or of another adapter.",
    ),
    Hook(
        f"{_SCHEDULER}._prefetch_kvcache",
        "around",
        "storage.keys:fetch_under_own_key",
        {"==0.5.17": "self, req"},
        "A request with a key would fetch the pages of those without one.",
    ),
)

HOOKS = (
    *_MODEL,
    *_REQUESTS,
    *_ANSWERS,
    *_SCHEDULING,
    *_TURNS,
    *_UPDATES,
    *_ROLLOUT,
    *_SESSIONS,
    *_EMBEDS,
    *_DISAGGREGATION,
    *_SPECULATION,
    *_LORA,
    *_WINDOWS,
    *_HOST_CACHE,
    *_STORAGE,
)
