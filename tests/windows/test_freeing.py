"""A window's slots that are freed while a batch's results are processed."""

from unittest import mock

import pytest
import torch

from support.checkpoints import write_checkpoint
from support.launching import resolve
from support.release import release

# `make adopt` passes no short set with a skipped test.
pytestmark = (
    pytest.mark.short
    if release() == "0.5.18"
    else pytest.mark.skip(reason="no other release defers this")
)


def test_the_slots_that_replace_them_are_not_freed(tmp_path):
    from sglang.srt.mem_cache.allocator.swa import SWATokenToKVPoolAllocator

    resolve(write_checkpoint(tmp_path, 2), "")  # installs the hooks
    allocator = object.__new__(SWATokenToKVPoolAllocator)
    allocator.page_size, allocator.swa_attn_allocator = 1, mock.Mock()
    allocator.full_to_swa_index_mapping = mapping = torch.tensor([0, 5])
    allocator.free_group_begin()
    allocator.free_swa(torch.tensor([1]))
    mapping[1] = 7
    allocator.free_group_end()
    freed = [call.args[0].tolist() for call in allocator.swa_attn_allocator.free.call_args_list]
    assert (freed, mapping[1]) == ([[5]], 7)
