"""The hooks of weight updates and releases of memory."""

from .row import ARRIVAL, COMPONENTS, RUNNER, SCHEDULER, TOKENIZER, WORKER, Table

_MEMORY = f"{COMPONENTS}.weight_updater:SchedulerWeightUpdaterManager"

HOOKS = Table()
HOOKS.add(
    "after",
    f"{RUNNER}.init_weight_updater",
    {"<0.5.21": "self"},
    "weights.receiving:use_receiving_updater",
    "sglang's updater copies as it reads, so a bad tensor leaves a mix of weights.",
)
HOOKS.add(
    "after",
    f"{RUNNER}.init_weight_updater",
    {">=0.5.21": "self"},
    "weights.receiving:use_session_updater",
    "As above, where updates come in a session.",
)
HOOKS.add(
    "around",
    {"<0.5.21": f"{WORKER}._deserialize_own_rank", ">=0.5.21": f"{WORKER}.deserialize_own_rank"},
    "self, serialized_named_tensors",
    "weights.receiving:seal",
    "A payload is unpickled outside any error handling, so a bad one ends the scheduler.",
)
HOOKS.add(
    "around",
    f"{SCHEDULER}.process_input_requests",
    "self, recv_reqs",
    "weights.ordering:hold_until_idle",
    "An update that meets a request changes the weights and then cannot flush the cache.",
)
HOOKS.add(
    "around",
    f"{TOKENIZER}._wait_for_model_update_from_disk",
    "self, obj",
    "weights.ordering:one_at_a_time",
    "A paused server takes no lock, and two updates would share one reply.",
)
HOOKS.add(
    "around",
    f"{SCHEDULER}.handle_generate_request",
    ARRIVAL,
    "weights.gate:admit",
    "A request would run on released memory, or on weights that were never sent again.",
)
HOOKS.add(
    "around",
    f"{SCHEDULER}.handle_embedding_request",
    ARRIVAL,
    "weights.gate:admit",
    "As above, for embeddings.",
)
HOOKS.add(
    "after",
    f"{SCHEDULER}.maybe_init_kv_release_gate",
    {">=1.0.1": "self"},
    "weights.gate:hold_nothing",
    "A request that waits for the pool would block the update that comes before the resume.",
)
HOOKS.add(
    "around",
    f"{_MEMORY}.end_weight_update",
    {">=0.5.21": "self, recv_req"},
    "weights.receiving:end_session",
    "sglang reports success even if a part of the update was refused.",
)
HOOKS.add(
    "around",
    f"{_MEMORY}.get_weights_by_name",
    "self, recv_req",
    "weights.gate:read_if_held",
    "Reading a released weight would end the scheduler.",
)
HOOKS.add(
    "around",
    f"{_MEMORY}.release_memory_occupation",
    "self, recv_req",
    "weights.memory:release",
    "sglang does not note that the weights are gone.",
)
HOOKS.add(
    "before",
    "sglang.srt.utils.torch_memory_saver_adapter:_TorchMemorySaverAdapterReal.pause",
    "self, tag",
    "weights.memory:await_kernels",
    "The saver unmaps memory under any kernel that still runs, as sglang's own copies may.",
)
HOOKS.add(
    "around",
    f"{_MEMORY}.resume_memory_occupation",
    "self, recv_req",
    "weights.memory:resume",
    "A resumed pool holds whatever the trainer left there.",
)
HOOKS.add(
    "around",
    "sglang.srt.utils.torch_memory_saver_adapter:TorchMemorySaverAdapter.create",
    "enable",
    "weights.memory:saver_for_device",
    "torch_memory_saver needs a GPU.",
)
HOOKS.add(
    "around",
    f"{RUNNER}.check_weights",
    {"<0.5.21": "self, action, allow_quant_error"},
    "weights.checker:check_all",
    "sglang's checker would copy the tables, and scramble RoPE for good.",
)
HOOKS.add(
    "around",
    f"{RUNNER}.check_weights",
    {">=1.0.1": "self, action, allow_quant_error, skip_tensor_list, names, *, role"},
    "weights.checker:check",
    "As above, where a request may choose tensors.",
)
HOOKS.add(
    "around",
    f"{RUNNER}.check_weights",
    {">=0.5.21,<1.0.1": "self, action, allow_quant_error, skip_tensor_list, *, role"},
    "weights.checker:check_unskipped",
    "As above, where a request may skip tensors.",
)
HOOKS.add(
    "before",
    f"{TOKENIZER}.pause_generation",
    "self, obj",
    "weights.pausing:note_mode",
    "Only requests that are paused in place stand in an update's way.",
)
HOOKS.add(
    "around",
    f"{SCHEDULER}.is_fully_idle",
    {
        "<0.5.21": "self, for_health_check",
        ">=0.5.21,<1.0.1": "self, for_health_check, ignore_waiting",
        ">=1.0.1": "self, for_health_check, ignore_waiting, ignore_idle_batches",
    },
    "weights.pausing:is_idle",
    "Retracted requests hold no KV, but would keep a paused server from a flush or a release.",
)
HOOKS.add(
    "around",
    f"{SCHEDULER}.get_new_batch_prefill",
    "self, running_batch",
    "weights.gate:hold_queue",
    "After a pause, retracted requests would run on released memory or on half an update.",
)
HOOKS.add(
    "around",
    f"{SCHEDULER}.pause_generation",
    {"<1.0.1": "self, recv_req"},
    "weights.pausing:let_stages_finish",
    "sglang would retract requests that another micro-batch is running, and die of it.",
)
