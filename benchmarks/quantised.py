"""Quantised servers on the 8B shape, which `--server` knows by name."""

import json
from typing import Any, NamedTuple

from benchmarks import shapes
from benchmarks.workloads import near


class Preset(NamedTuple):
    weights: tuple[str, ...]
    kv_cache_dtype: str
    targets: dict[str, float]  # speed-ups over the published patch in bfloat16, by workload

    @property
    def flags(self) -> list[str]:
        return [*self.weights, "--kv-cache-dtype", self.kv_cache_dtype]


def _stored(config: dict[str, Any]) -> tuple[str, ...]:
    return "--json-model-override-args", json.dumps({"quantization_config": config})


_FP8, _E4M3 = ("--quantization", "fp8"), "fp8_e4m3"
_WITH_FP8 = {"decode-1": 1.87, "decode-8": 1.88, "decode-32": 1.83, "prefill-2048": 1.75}
PRESETS = {
    "fp8": Preset(_FP8, _E4M3, {name: near(ratio) for name, ratio in _WITH_FP8.items()}),
    "w4a16": Preset(_stored(shapes.W4A16), _E4M3, {"decode-1": 2.5}),
    "fp8-block": Preset(_stored(shapes.FP8_BY_BLOCK), _E4M3, {}),
    "int4": Preset((), "int4", {}),
    "fp8-int4": Preset(_FP8, "int4", {"reasoning": 3.0, "pool": 7.0}),
}
