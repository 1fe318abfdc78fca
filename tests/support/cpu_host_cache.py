"""Run in a test's server, so that sglang's hierarchical cache works on a CPU.

Only CUDA is replaced: its streams, its pinned memory and the two kernels that copy slots. The
tree, the threads, the files and our hooks are the real ones.
"""

from unittest import mock

import torch


class Done:
    """An event or a stream, of copies that end before their call returns."""

    def __init__(self, *_, **__):
        pass

    record = wait = wait_event = wait_stream = synchronize = __init__

    def query(self):
        return True

    def elapsed_time(self, _):
        return 1.0


def _layers(host, device_pool):
    """The K and V of each layer: on the host, and on the device."""
    ours = [*host.k_data_refs, *host.v_data_refs]
    if hasattr(host, "device_k_buffers"):
        return list(zip(ours, [*host.device_k_buffers, *host.device_v_buffers], strict=True))
    return list(zip(ours, [*device_pool.k_buffer, *device_pool.v_buffer], strict=True))


def _back_up(host, device_pool, host_slots, device_slots, _):
    for ours, theirs in _layers(host, device_pool):
        ours[host_slots] = theirs[device_slots]


def _load(host, device_pool, host_slots, device_slots, layer, *_, **__):
    for ours, theirs in _layers(host, device_pool)[layer :: host.layer_num]:
        theirs[device_slots] = ours[host_slots]


def _unpinned(init_kv_buffer):
    def allocate(host):
        host.pin_memory = False
        return init_kv_buffer(host)

    return allocate


def install():
    from sglang.srt.mem_cache.pool_host import base
    from sglang.srt.mem_cache.pool_host.mha import MHATokenToKVPoolHost as HostPool
    from sglang.srt.scale_seq.rules import features

    vars(features.HOST_CACHE)["needs_gpu"] = False
    for name in ("wait_event", "wait_stream", "synchronize"):
        mock.patch.object(torch.cpu.Stream, name, Done.__init__, create=True).start()
    torch.cpu.Event = Done
    base.HICACHE_HOST_MEMORY_RESERVE_BYTES = 0
    HostPool.init_kv_buffer = _unpinned(HostPool.init_kv_buffer)
    HostPool.backup_from_device_all_layer, HostPool.load_to_device_per_layer = _back_up, _load


if __name__ == "__main__":
    install()
