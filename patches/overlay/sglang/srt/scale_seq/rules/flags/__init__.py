"""The class of each field of `ServerArgs`, by its whole name. A release has only some of them."""

PHASE_BACKENDS = ("prefill_attention_backend", "decode_attention_backend")
_SPELLINGS = {
    "ep_join_mode": "--elastic-ep-join-mode",
    "fp8_gemm_runner_backend": "--fp8-gemm-backend",
}


def spelling(field: str) -> str:
    return _SPELLINGS.get(field, "--" + field.replace("_", "-"))
