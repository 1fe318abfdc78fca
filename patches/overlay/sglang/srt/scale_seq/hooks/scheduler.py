"""The hooks of admission, interleaving and a step's results."""

from .row import COMPONENTS, MANAGERS, REQ, RESULTS, SCHEDULER, Table, method

_ADDER = {
    "<1.0.1": f"{MANAGERS}.schedule_policy:PrefillAdder",
    ">=1.0.1": f"{COMPONENTS}.prefill_admission:PrefillAdder",
}
_FORWARD = (
    "self, batch, forward_batch, pp_proxy_tensors, is_verify, skip_attn_backend_init, *, "
    "capture_hidden_mode"
)

HOOKS = Table()
HOOKS.add(
    "around",
    method(REQ, "_compute_max_prefix_len"),
    "self, input_len",
    "scheduler.hidden_states:longest_reuse",
    "The cache holds no hidden states, so those of a reused prefix would be missing.",
)
HOOKS.add(
    "around",
    f"{RESULTS}._append_prefill_hidden_states",
    "self, *, req, logits_output, hidden_state_offset, capture_hidden_mode, "
    "extend_input_len, store",
    "scheduler.hidden_states:keep_each_once",
    "sglang keeps only a prompt's last chunk, and keeps it again after a retraction.",
)
HOOKS.add(
    "before",
    f"{COMPONENTS}.output_streamer:_GenerationStreamAccumulator.to_payload",
    "self, *, dp_rank, is_idle_batch",
    "scheduler.hidden_states:hold_until_the_end",
    "Each chunk would carry all the hidden states so far, the prompt's included.",
)
HOOKS.add(
    "before",
    "sglang.srt.layers.sampler:Sampler._preprocess_logits",
    {"<1.0.1": "self, logits, sampling_info"},
    "scheduler.grammar_exhausted:unmask_rows_of_sampler",
    "A row in which no token is allowed would be NaN, and end the server.",
)
HOOKS.add(
    "before",
    "sglang.srt.sampling.sampling_pipeline:_adjust_after_watermark",
    {
        ">=1.0.1": "logits, sampling_info, *, logprob_logits, rows_per_request, "
        "uncommitted_output_ids"
    },
    "scheduler.grammar_exhausted:unmask_rows",
    "As above, where that step has left the sampler.",
)
HOOKS.add(
    "around",
    f"{RESULTS}._apply_prefill_grammar",
    {
        "<1.0.1": "self, *, req, next_token_id, already_advanced",
        ">=1.0.1": "self, *, req, next_token_id, advance",
    },
    "scheduler.grammar_exhausted:fail_request",
    "The request of such a row would get a wrong token, and no reason or HTTP 500.",
)
HOOKS.add(
    "around",
    f"{RESULTS}._accept_grammar_tokens",
    "self, req, tokens",
    "scheduler.grammar_exhausted:fail_request",
    "As above, while decoding.",
)
HOOKS.add(
    "after",
    f"{SCHEDULER}.init_deterministic_inference_config",
    "self",
    "scheduler.admission:fit_scheduler",
    "Only the scheduler knows the pool, which bounds the longest prompt.",
)
HOOKS.add(
    "around",
    "sglang.srt.mem_cache.allocation:alloc_for_decode",
    {"<1.0.1": "batch, token_per_req"},
    "scheduler.next_slots:allocate",
    "With pages it takes a seventh of the host's step, which is what a small model waits for.",
)
HOOKS.add(
    "around",
    f"{SCHEDULER}.get_new_batch_prefill",
    "self, running_batch",
    "scheduler.interleave.order:decode_first",
    "sglang prefills all that waits before it decodes again.",
)
HOOKS.add(
    "before",
    method(_ADDER, "add_one_req"),
    "self, req, has_chunked_req, truncation_align_size",
    "scheduler.interleave.chunk_size:shorten",
    "Only here is it known how much of a prompt is cached.",
)
HOOKS.add(
    "before",
    method(_ADDER, "add_chunked_req"),
    {"<1.0.1": "self, req", ">=1.0.1": "self, req, truncation_align_size"},
    "scheduler.interleave.chunk_size:shorten",
    "Chunks of one length take longer as the context grows.",
)
HOOKS.add(
    "around",
    f"{SCHEDULER}.is_disable_overlap_for_batch",
    {"<1.0.1": "self, batch, last_batch"},
    "scheduler.interleave.delivery:before_batch",
    "A step's tokens wait for the next launch, which may last as long as its prefill.",
)
HOOKS.add(
    "around",
    f"{SCHEDULER}.should_process_last_batch_early",
    {">=1.0.1": "self, last_batch"},
    "scheduler.interleave.delivery:before_chunk",
    "As above, where it is asked before the next batch is known.",
)
HOOKS.add(
    "around",
    "sglang.srt.sampling.penaltylib.orchestrator:BatchedPenalizerOrchestrator.__init__",
    {"<1.0.1": "self, vocab_size, batch, penalizers"},
    "scheduler.penalties:leave_to_us",
    "sglang's penalties lag a token, and are forgotten after a retraction.",
)
HOOKS.add(
    "before",
    f"{MANAGERS}.tp_worker:TpModelWorker.forward_batch_generation",
    {"<0.5.22": _FORWARD, ">=0.5.22,<1.0.1": f"{_FORWARD}, return_kv_loc_plan"},
    "scheduler.penalties:before_forward",
    "Here the batch has its requests, and its newest tokens on the device.",
)
HOOKS.add(
    "before",
    "sglang.srt.sampling.sampling_batch_info:SamplingBatchInfo.apply_logits_bias",
    {"<1.0.1": "self, logits"},
    "scheduler.penalties:before_sampling",
    "Penalties come before the grammar and the bias.",
)
HOOKS.add(
    "after",
    f"{SCHEDULER}.get_next_batch_to_run",
    "self, running_batch, last_batch",
    "scheduler.full_pool:forget_merged_prefill",
    "If all of a micro-batch is retracted, its last prefill would join it again without slots.",
)
