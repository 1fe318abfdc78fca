"""The hooks of the HTTP process."""

from .row import NEXT_ROUND, REQ, TOKENIZER, Table, method

_HTTP = "sglang.srt.entrypoints.http_server"
_OPENAI = "sglang.srt.entrypoints.openai"

HOOKS = Table()
HOOKS.add(
    "around",
    f"{TOKENIZER}.generate_request",
    "self, obj, request",
    "requests.arrival:receive",
    "Every request begins and ends here. sglang takes its fields and its batch's shape on trust.",
)
HOOKS.add(
    "before",
    f"{TOKENIZER}.abort_request",
    "self, rid, abort_all",
    "requests.dispatch:note_abort",
    "sglang knows only those parts of a large request that have been sent.",
)
HOOKS.add(
    "before",
    f"{TOKENIZER}._validate_one_request",
    {
        "<1.0.1": "self, obj, input_ids",
        ">=1.0.1": "self, obj, input_ids, *, is_multimodal, token_type_ids",
    },
    "requests.tokenized:check",
    "Only here can a prompt's tokens get HTTP 400 before it is queued.",
)
HOOKS.add(
    "before",
    f"{TOKENIZER}._dispatch_to_scheduler",
    "self, obj",
    "requests.controls:check_control",
    "Some control messages would end the scheduler.",
)
HOOKS.add(
    "before",
    "sglang.srt.entrypoints.engine:Engine.collective_rpc",
    "self, method, **kwargs",
    "requests.controls:check_rpc",
    "A saved model would have fused tensors, which we cannot load.",
)
HOOKS.add(
    "around",
    f"{TOKENIZER}._should_use_batch_tokenization",
    "self, batch_size, requests",
    "requests.arrival:checks_batch_first",
    "The first texts of a batch would be running by the time a later one is refused.",
)
HOOKS.add(
    "before",
    f"{TOKENIZER}.configure_logging",
    "self, obj",
    "requests.controls:check_logging",
    "sglang changes each setting before it looks at the next.",
)
HOOKS.add(
    "before",
    "sglang.srt.entrypoints.engine:Engine._set_startup_time",
    {
        "<1.0.1": "tokenizer_manager, scheduler_init_result, startup_tic",
        ">=1.0.1": "set_startup_time, scheduler_init_result, startup_tic",
    },
    "requests.reports:extend_handshake",
    "The schedulers have just reported what /server_info will show.",
)
HOOKS.add(
    "before",
    f"{TOKENIZER}.set_startup_time",
    "self, startup_time",
    "requests.reports:report_longest_request",
    "/v1/models would give the context length, where the pool is often smaller.",
)
HOOKS.add(
    "around",
    f"{TOKENIZER}._tokenize_one_request",
    "self, obj",
    "requests.embeds:tokenize",
    "sglang's path for input_embeds fails beside other prompts, and after a retraction.",
)
HOOKS.add(
    "around",
    method(REQ, "init_next_round_input"),
    NEXT_ROUND,
    "requests.embeds:allow_reuse",
    "sglang reuses nothing for a request with overrides, not even for its own samples.",
)
HOOKS.add(
    "after",
    f"{TOKENIZER}.init_running_status",
    "self",
    "requests.limits:lift_upstream_limits",
    "The limits would differ between releases.",
)
HOOKS.add(
    "after",
    f"{_HTTP}:set_global_state",
    "global_state",
    "requests.body:guard_routes",
    "A route reads a body of any size, and may tokenise it on the event loop.",
)
HOOKS.add(
    "around",
    f"{_HTTP}:ORJSONRequest.json",
    "self",
    "requests.body:check_json",
    "A route renders a chat and checks its schemas before the request arrives.",
)
HOOKS.add(
    "around",
    f"{_OPENAI}.serving_base:OpenAIServingBase.handle_request",
    {"<1.0.1": "self, request, raw_request"},
    "requests.body:encode_reply",
    "FastAPI would walk a large reply in Python, on the event loop.",
)
HOOKS.add(
    "before",
    f"{_OPENAI}.serving_base:OpenAIServingBase.handle_request",
    "self, request, raw_request",
    "requests.fields:ask_for_the_last_state",
    "These routes return one hidden state, and would have all of them computed and sent.",
)
for _route in ("Tokenize", "Detokenize"):
    HOOKS.add(
        "around",
        f"{_OPENAI}.serving_tokenize:OpenAIServing{_route}._handle_non_streaming_request",
        "self, adapted_request, request, raw_request",
        "requests.body:count_in_thread",
        "A long list would be worked through on the event loop.",
    )
