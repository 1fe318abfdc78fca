"""What `doctor` says of a quantised checkpoint."""

from __future__ import annotations

from collections import Counter
from dataclasses import replace

from scale_seq.errors import name_some
from scale_seq.models.capacity import Config, Flags, Host
from scale_seq.models.diagnosis import OK, WARN, Diagnosis
from scale_seq.models.rules import checkpoint


def check_quantised(diagnosis: Diagnosis, config: Config, flags: Flags, host: Host) -> Flags:
    """The flags as the server will resolve them."""
    if (quantisation := checkpoint.quantisation_of(config)) is None:
        return flags
    on_gpu = host.card_gib is not None
    counts = Counter(map(str, quantisation.schemes.values()))
    found = [f"{scheme} ({count} modules)" for scheme, count in counts.items()]
    found += ["KV scales"] * quantisation.has_kv_scales
    diagnosis.add(OK, "model", f"quantised: {', '.join(found) or 'no module'}")
    served = checkpoint.gpu_schemes(config, flags.tp_size, host.card) if on_gpu else {}
    if dequantised := [module for module in quantisation.schemes if module not in served]:
        what = f"no kernel takes {name_some(dequantised)}, which" if on_gpu else "the weights"
        dtype = "bfloat16" if on_gpu else "float32 on the CPU"
        diagnosis.add(WARN, "model", f"{what} will be dequantised to {dtype}")
    if not (quantisation.has_kv_scales and flags.kv_cache_dtype == "auto"):
        return flags
    if checkpoint.uses_kv_scales(host.launch(config, flags), host.card if on_gpu else None):
        return replace(flags, kv_cache_dtype="fp8_e4m3")
    later = ". From compute capability 8.9 on, they double the pool" if on_gpu else ""
    diagnosis.add(WARN, "model", checkpoint.UNUSED_KV_SCALES + later)
    return flags
