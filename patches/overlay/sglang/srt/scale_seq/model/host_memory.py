"""Pinned host memory that the GPU reads and writes as if it were its own."""

from __future__ import annotations

import math
import weakref

import torch

from sglang.srt.scale_seq.model.free_memory import free_host_bytes

_MAX_SHARE_OF_FREE_MEMORY = 0.8  # pinned pages cannot be reclaimed
_allocations: weakref.WeakValueDictionary[int, _Pinned] = weakref.WeakValueDictionary()


class _Pinned:
    """Owns one allocation. torch's own pinned allocator would round it up to a power of two."""

    def __init__(self, num_bytes: int) -> None:
        from cuda.bindings import driver

        torch.cuda.synchronize()  # makes the device's context current for the driver
        flags = driver.CU_MEMHOSTALLOC_DEVICEMAP | driver.CU_MEMHOSTALLOC_PORTABLE
        status, address = driver.cuMemHostAlloc(num_bytes, flags)
        if status != driver.CUresult.CUDA_SUCCESS:
            raise MemoryError(f"the driver answered {status.name}")
        weakref.finalize(self, driver.cuMemFreeHost, address)
        _allocations[int(address)] = self
        self.__cuda_array_interface__ = {
            "version": 2,
            "shape": (num_bytes,),
            "typestr": "|u1",
            "data": (int(address), False),
        }


def empty_on_host(shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
    """A CUDA tensor that lies in host memory. Raises `MemoryError` if that cannot be pinned."""
    num_bytes, free_bytes = math.prod(shape) * dtype.itemsize, free_host_bytes()
    if num_bytes > _MAX_SHARE_OF_FREE_MEMORY * free_bytes:
        raise MemoryError(f"{num_bytes / 1e9:.1f} GB are needed, {free_bytes / 1e9:.1f} are free")
    return torch.as_tensor(_Pinned(num_bytes), device="cuda").view(dtype).view(shape)


def is_on_host(tensor: torch.Tensor) -> bool:
    """Whether `empty_on_host` made it. The memory saver leaves such a tensor alone."""
    return tensor.data_ptr() in _allocations
