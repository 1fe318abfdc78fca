"""Servers on quantised checkpoints of the 8B shape, which `--server` knows by name."""

import json
from typing import Any, NamedTuple

from benchmarks import shapes


class Preset(NamedTuple):
    quantization_config: dict[str, Any]
    targets: dict[str, float]  # speed-ups over the published patch in bfloat16, by workload

    @property
    def flags(self) -> list[str]:
        override = json.dumps({"quantization_config": self.quantization_config})
        return ["--json-model-override-args", override, "--kv-cache-dtype", "fp8_e4m3"]


PRESETS = {
    "w4a16": Preset(shapes.W4A16, {"decode-1": 1.9}),
    "fp8-block": Preset(shapes.FP8_BY_BLOCK, {}),
}
