"""What `doctor` says of a quantised checkpoint."""

from __future__ import annotations

from collections import Counter
from dataclasses import replace
from typing import NamedTuple

from scale_seq.errors import name_some
from scale_seq.models.capacity import Flags
from scale_seq.models.diagnosis import OK, WARN, Diagnosis
from scale_seq.models.model_config import ModelConfig
from scale_seq.models.rules import checkpoint, reporting


class Host(NamedTuple):
    """Where the server will run, as far as that is known."""

    release: str | None = None
    runs_e4m3: bool = True


def check_quantised(
    diagnosis: Diagnosis, config: ModelConfig, on_gpu: bool, flags: Flags, host: Host
) -> Flags:
    """The flags as the server will resolve them. Raises if it would refuse them."""
    with reporting():
        checkpoint.check_launch(config.for_rules(), flags.quantization, host.release)
    if (quantisation := config.quantisation()) is None:
        return flags
    counts = Counter(map(str, quantisation.schemes.values()))
    found = [f"{scheme} ({count} modules)" for scheme, count in counts.items()]
    found += ["KV scales"] * quantisation.has_kv_scales
    diagnosis.add(OK, "model", f"quantised: {', '.join(found) or 'no module'}")
    served = checkpoint.gpu_schemes(config.for_rules(), flags.tp_size) if on_gpu else {}
    if dequantised := [module for module in quantisation.schemes if module not in served]:
        what = f"no kernel takes {name_some(dequantised)}, which" if on_gpu else "the weights"
        dtype = "bfloat16" if on_gpu else "float32 on the CPU"
        diagnosis.add(WARN, "model", f"{what} will be dequantised to {dtype}")
    if not (quantisation.has_kv_scales and flags.kv_cache_dtype == "auto"):
        return flags
    if on_gpu and host.runs_e4m3:
        return replace(flags, kv_cache_dtype="fp8_e4m3")
    diagnosis.add(WARN, "model", "there is no fp8_e4m3 KV here, so the KV scales are not needed")
    return flags
