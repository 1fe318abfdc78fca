"""The hooks of sessions."""

from .row import ARRIVAL, COMPONENTS, CONTROL, NEXT_ROUND, REQ, SCHEDULER, Table, method

_SESSION = "sglang.srt.session.session_controller:Session"

HOOKS = Table()
HOOKS.add(
    "around",
    f"{CONTROL}.open_session",
    "self, obj, request",
    "requests.sessions:open_session",
    "A timeout is taken on trust, and only the scheduler knows which sessions stream.",
)
HOOKS.add(
    "before",
    f"{CONTROL}.close_session",
    "self, obj, request",
    "requests.sessions:close_session",
    "A closed session no longer streams.",
)
HOOKS.add(
    "around",
    f"{SCHEDULER}.handle_generate_request",
    ARRIVAL,
    "scheduler.sessions.arrival:receive",
    "A refused turn would end the one in flight, and a truncated one never be admitted.",
)
HOOKS.add(
    "around",
    f"{_SESSION}.create_req",
    {
        "<0.5.20": "self, req, tokenizer, vocab_size, eos_token_ids",
        ">=0.5.20,<0.5.23": "self, req, tokenizer, vocab_size, eos_token_ids, disagg_mode",
        ">=0.5.23,<1.0.1": "self, req, tokenizer, vocab_size, eos_token_ids, disagg_mode, "
        "req_factory",
        ">=1.0.1": "self, req, tokenizer, vocab_size, eos_token_ids, disagg_mode, "
        "req_factory, dllm_config",
    },
    "scheduler.sessions.history:begin",
    "A turn changes its session before it is judged.",
)
HOOKS.add(
    "around",
    f"{SCHEDULER}._add_request_to_queue",
    "self, req, is_retracted",
    "scheduler.sessions.history:enqueue",
    "A refused turn would stay in the history, as one token.",
)
HOOKS.add(
    "before",
    f"{COMPONENTS}.output_sender:SenderWrapper.send_output",
    "self, output, recv_obj",
    "scheduler.sessions.history:note_abort",
    "A session would wait for ever for a turn that was dropped from the queue.",
)
HOOKS.add(
    "around",
    f"{_SESSION}.finish_req",
    "self, req",
    "scheduler.sessions.history:finish",
    "A retracted turn would count as finished.",
)
HOOKS.add(
    "after",
    "sglang.srt.session.streaming_session:StreamingSession.try_cache_finished_req",
    {"<0.5.21": "self, req, is_insert, **kwargs", ">=0.5.21": "self, req"},
    "scheduler.sessions.held_kv:release_retracted",
    "Retracting a streaming turn would free nothing.",
)
HOOKS.add(
    "after",
    "sglang.srt.session.streaming_session:StreamingSession.try_cache_finished_req",
    {"<0.5.21": "self, req, is_insert, **kwargs", ">=0.5.21": "self, req"},
    "scheduler.sessions.held_kv:leave_out_last_token",
    "The next turn would read a slot that no step has filled.",
)
HOOKS.add(
    "before",
    f"{SCHEDULER}.on_idle",
    "self",
    "scheduler.sessions.held_kv:end_stall",
    "Requests would wait for ever for slots that streaming sessions hold.",
)
HOOKS.add(
    "around",
    f"{_SESSION}Controller.maybe_reap",
    "self, now, interval",
    "scheduler.sessions.expiry:reap_if_alone",
    "Ranks would close a session in different passes.",
)
HOOKS.add(
    "around",
    f"{COMPONENTS}.request_receiver:SchedulerRequestReceiver._pull_raw_reqs",
    "self",
    "scheduler.sessions.expiry:add_closings",
    "What the first rank adds here reaches every rank in the same pass.",
)
HOOKS.add(
    "before",
    method(REQ, "init_next_round_input"),
    NEXT_ROUND,
    "scheduler.sessions.scoring:hide_start",
    "sglang ignores logprob_start_len in a streaming session.",
)
HOOKS.add(
    "before",
    method(REQ, "_compute_max_prefix_len"),
    "self, input_len",
    "scheduler.sessions.scoring:restore_start",
    "Here logprob_start_len bounds the prefix that is reused.",
)
