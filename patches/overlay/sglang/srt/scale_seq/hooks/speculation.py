"""The hooks of speculation."""

from .row import EXECUTOR, MANAGERS, POOL_PRICING, REQ, RUNNER, SCHEDULER, TOKENIZER, Table, method

HOOKS = Table()
HOOKS.add(
    "around",
    "sglang.srt.arg_groups.speculative_hook:_disable_overlap_schedule_for_cpu",
    "server_args",
    "speculation.scheduling:keep_overlap",
    "Our worker overlaps on a CPU too, so the CPU tests cover the GPU's schedule.",
)
HOOKS.add(
    "before",
    f"{SCHEDULER}.init_model_worker",
    {"<1.0.1": "self"},
    "speculation.scheduling:hide_draft",
    "The scheduler would look for the runner and the states of sglang's own draft worker.",
)
HOOKS.add(
    "around",
    f"{SCHEDULER}.init_moe_gemm_config",
    {">=1.0.1": "self"},
    "speculation.scheduling:hide_draft_config",
    "As above. From here it reads the draft's config too, and refuses a shorter context.",
)
HOOKS.add(
    "before",
    f"{RUNNER}.init_spec_aux_hidden_state",
    "self",
    "speculation.scheduling:hide_draft",
    "The runner would price a draft's layers as wide ones, and ask the model for its states.",
)
HOOKS.add(
    "around",
    f"{SCHEDULER}.maybe_init_draft_worker",
    "self",
    "speculation.scheduling:create_worker",
    "sglang's workers verify trees, which our attention cannot mask.",
)
HOOKS.add(
    "after",
    POOL_PRICING,
    "self, kvc",
    "speculation.scheduling:price_draft",
    "A draft model keeps one row of its own KV for each slot.",
)
HOOKS.add(
    "after",
    f"{SCHEDULER}.init_model_worker",
    "self",
    "speculation.scheduling:leave_room",
    "A request that fills the pool would lack the slots for its last chain.",
)
HOOKS.add(
    "around",
    f"{EXECUTOR}.model_runner_components.cuda_graph_setup:capture_decode_graph",
    {"<1.0.1": "*, model_runner", ">=1.0.1": "*, model_runner, prefill_runner"},
    "speculation.scheduling:skip_graphs",
    "Our worker has its own decode graphs, with and without the draft.",
)
HOOKS.add(
    "after",
    f"{SCHEDULER}.init_overlap",
    "self",
    "speculation.scheduling:never_wait",
    "The host would wait at every step for lengths that our worker does not read.",
)
HOOKS.add(
    "around",
    method(REQ, "update_finish_state"),
    "self, new_accepted_len",
    "speculation.scheduling:finish_at_first_stop",
    "Of two reasons to stop within one chain, sglang may take the later.",
)
HOOKS.add(
    "after",
    f"{TOKENIZER}.init_running_status",
    "self",
    "speculation.scheduling:reserve_no_output",
    "sglang counts a chain of EAGLE3 against a request's length. Ours takes no output slots.",
)
HOOKS.add(
    "around",
    "sglang.srt.server_args:ServerArgs.check_server_args",
    {"<0.5.19": "self"},
    "speculation.validation:check_as_ours",
    "sglang refuses mixed chunks with speculation, and adapters with a draft model.",
)
HOOKS.add(
    "around",
    "sglang.srt.arg_groups.validation_hook:check_server_args",
    {">=0.5.19": "server_args"},
    "speculation.validation:check_as_ours",
    "sglang refuses mixed chunks with some algorithms.",
)
HOOKS.add(
    "around",
    "sglang.srt.arg_groups.lora_hook:check_lora_speculative_compatibility",
    {">=0.5.19": "server_args"},
    "speculation.validation:allow_adapters",
    "sglang refuses adapters with some algorithms.",
)
HOOKS.add(
    "around",
    "sglang.srt.arg_groups.speculative_hook:handle_speculative_decoding",
    "server_args",
    "speculation.mixing:keep_flag",
    "sglang switches mixed chunks off.",
)
HOOKS.add(
    "around",
    f"{SCHEDULER}.should_process_last_batch_early",
    {">=1.0.1": "self, last_batch"},
    "speculation.mixing:read_result_first",
    "A mixed chunk would be put together while the last chain's length is unknown.",
)
HOOKS.add(
    "before",
    f"{SCHEDULER}.get_next_batch_to_run",
    {"<1.0.1": "self, running_batch, last_batch"},
    "speculation.mixing:read_result",
    "As above.",
)
HOOKS.add(
    "around",
    f"{SCHEDULER}.process_batch_result",
    {"<1.0.1": "self, batch, result"},
    "speculation.mixing:skip_if_read",
    "The event loop would process that result again.",
)
HOOKS.add(
    "before",
    f"{MANAGERS}.schedule_batch:ScheduleBatch.mix_with_running",
    {"<0.5.19": "self, running_batch"},
    "speculation.mixing:as_plain_step",
    "A speculative step has no slot or length of its own on the host.",
)
HOOKS.add(
    "around",
    "sglang.srt.mem_cache.allocation_sizing:get_req_to_token_extra_context_len",
    {">=0.5.18,<1.0.1": ""},
    "speculation.scheduling:widen_rows",
    "With pages of one token, a request at the context's end would write into the next one's row.",
)
HOOKS.add(
    "around",
    {
        "<1.0.1": "sglang.srt.utils.hf_transformers.config:get_config",
        ">=1.0.1": "sglang.srt.hf_transformers.config:get_config",
    },
    "model, trust_remote_code, revision, model_override_args, model_config_parser, **kwargs",
    "speculation.validation:read_speculators",
    "sglang looks at a draft's config, and cannot read one from `speculators`.",
)
