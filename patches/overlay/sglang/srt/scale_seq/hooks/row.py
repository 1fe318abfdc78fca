"""A row of the table, and the classes that many rows name."""

from __future__ import annotations

from typing import Literal, NamedTuple

Kind = Literal["before", "after", "around"]
Target = str | dict[str, str]  # module:name, or that for each range of releases
Parameters = str | dict[str, str]  # the target's, or those for each range of releases


class Hook(NamedTuple):
    """Our function gets the target's arguments in order, as many as it has parameters for.

    Before and after, its result is dropped. Around, it first gets `proceed`, which calls the
    target with the same arguments but for those given by name, and its result is the target's.
    It is not called if the first argument has, or is, another model's `ModelConfig`.
    """

    target: str  # module:name, where it is defined
    kind: Kind
    function: str  # module:name, under sglang.srt.scale_seq
    releases: dict[str, str]  # the target's parameters, for each range of releases
    reason: str


class Table(list[Hook]):
    """One part of the table."""

    def add(
        self, kind: Kind, target: Target, parameters: Parameters, function: str, reason: str
    ) -> None:
        for where, name in _by_release(target).items():
            releases = {
                ",".join(filter(None, (where, when))): names
                for when, names in _by_release(parameters).items()
            }
            self.append(Hook(name, kind, function, releases, reason))


def method(owner: dict[str, str], name: str) -> dict[str, str]:
    """Of a class that has moved."""
    return {releases: f"{place}.{name}" for releases, place in owner.items()}


def _by_release(value: str | dict[str, str]) -> dict[str, str]:
    return {"": value} if isinstance(value, str) else value


MANAGERS = "sglang.srt.managers"
COMPONENTS = f"{MANAGERS}.scheduler_components"
EXECUTOR = "sglang.srt.model_executor"
TOKENIZER = f"{MANAGERS}.tokenizer_manager:TokenizerManager"
CONTROL = f"{MANAGERS}.tokenizer_control_mixin:TokenizerControlMixin"
SCHEDULER = f"{MANAGERS}.scheduler:Scheduler"
RUNNER = f"{EXECUTOR}.model_runner:ModelRunner"
RESULTS = f"{COMPONENTS}.batch_result_processor:SchedulerBatchResultProcessor"
BUILDER = "sglang.srt.mem_cache.kv_cache_configurator:KVCacheConfigurator"
POOL_PRICING = f"{EXECUTOR}.pool_configurator:DefaultPoolConfigurator.__init__"
WORKER = f"{MANAGERS}.tp_worker:BaseTpWorker"
REQ = {"<1.0.1": f"{MANAGERS}.schedule_batch:Req", ">=1.0.1": f"{MANAGERS}.req:Req"}

ARRIVAL = {"<0.5.19": "self, recv_req", ">=0.5.19": "self, recv_req, *, mm_input_error"}
NEXT_ROUND = {
    "<1.0.1": "self, tree_cache, cow_mamba",
    ">=1.0.1": "self, tree_cache, cow_mamba, *, defer_cow_slot",
}
FLUSH = {"<1.0.1": "self, empty_cache", ">=1.0.1": "self, empty_cache, *, pp_all_idle"}
_POOLS = "self, *, full_max_total_num_tokens, swa_max_total_num_tokens, mha_pool_class"
WINDOW_POOLS = {"<1.0.1": _POOLS, ">=1.0.1": f"{_POOLS}, hybrid_pool_class"}
