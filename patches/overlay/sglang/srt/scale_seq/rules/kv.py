"""The bytes that a token's K, or its V, takes in one layer."""

INT4 = "int4"
INT4_EXTRA_BYTES = 4  # of a head's vector: its scale and its zero
_ALIGNMENT = 16  # for the kernels' loads, and the host cache's copies


def bits_of(kv_cache_dtype: str) -> int:
    """Of a value, on a GPU."""
    return 4 if kv_cache_dtype == INT4 else 8 if kv_cache_dtype.startswith("fp8") else 16


def slot_bytes(bits: int, num_vectors: int, head_dim: int) -> int:
    """A token has a vector for each row and KV head."""
    if bits != 4:
        return num_vectors * head_dim * bits // 8
    return -(-num_vectors * (head_dim // 2 + INT4_EXTRA_BYTES) // _ALIGNMENT) * _ALIGNMENT


def int4_refusal(head_dim: int) -> str | None:
    """A Hadamard matrix's size is a power of two."""
    if head_dim >= 8 and head_dim.bit_count() == 1:
        return None
    return f"--kv-cache-dtype int4 is not supported with head_dim {head_dim}; launch without it."
