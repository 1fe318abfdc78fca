"""Servers on the 8B shape with quantised weights and FP8 KV, which `--server` knows by name."""

import json
from typing import Any, NamedTuple

from benchmarks import shapes


class Preset(NamedTuple):
    quantization_config: dict[str, Any] | None  # without one, the server rounds to FP8
    targets: dict[str, float]  # speed-ups over the published patch in bfloat16, by workload

    @property
    def flags(self) -> list[str]:
        override = json.dumps({"quantization_config": self.quantization_config})
        weights = ["--json-model-override-args", override]
        if self.quantization_config is None:
            weights = ["--quantization", "fp8"]
        return [*weights, "--kv-cache-dtype", "fp8_e4m3"]


PRESETS = {
    "fp8": Preset(
        None, {"decode-1": 1.95, "decode-8": 1.85, "decode-32": 1.75, "prefill-2048": 1.65}
    ),
    "w4a16": Preset(shapes.W4A16, {"decode-1": 1.9}),
    "fp8-block": Preset(shapes.FP8_BY_BLOCK, {}),
}
