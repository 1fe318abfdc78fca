"""Linear layers with 4-bit weights, held as `kernels/gemm_w4a16.py` reads them."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import nn

from sglang.srt.layers.quantization.base_config import LinearMethodBase
from sglang.srt.scale_seq.kernels.gemm import multiply
from sglang.srt.scale_seq.kernels.gemm_w4a16 import BLOCK, pack
from sglang.srt.scale_seq.kernels.operands import Matrix
from sglang.srt.scale_seq.rules.checkpoint import Scheme


class W4A16Method(LinearMethodBase):
    def __init__(self, scheme: Scheme) -> None:
        self.group_size = scheme.span[1]

    def create_weights(
        self,
        layer: nn.Module,
        input_size_per_partition: int,
        output_partition_sizes: list[int],
        weight_loader: Callable[..., None],
        **_: Any,
    ) -> None:
        """The words start random, since --load-format dummy fills only floats."""
        rows, columns = sum(output_partition_sizes), input_size_per_partition
        shape = (columns // BLOCK, rows, BLOCK // 4)
        words = torch.randint(-(2**15), 2**15, shape, dtype=torch.int16)
        scales = torch.empty(columns // self.group_size, rows, 2, dtype=torch.bfloat16)
        sharding = {"input_dim": 0, "output_dim": 1, "weight_loader": weight_loader}
        for name, tensor in (("weight", words), ("weight_scale", scales)):
            parameter = nn.Parameter(tensor, requires_grad=False)
            vars(parameter).update(sharding)
            layer.register_parameter(name, parameter)

    def apply(self, layer: Any, x: torch.Tensor, bias: torch.Tensor | None = None) -> torch.Tensor:
        out = x.new_empty(len(x), layer.weight.shape[1])
        multiply(Matrix(x.contiguous()), Matrix(layer.weight, layer.weight_scale), out, "stored")
        return out if bias is None else out.add_(bias)


def repack(
    tensors: Mapping[str, torch.Tensor], stored: Scheme, served: Scheme, columns: int
) -> dict[str, torch.Tensor]:
    """From a module's tensors in a checkpoint to its parameters."""
    codes, zeros = stored.unpack(tensors, columns)
    groups = (len(codes), columns // served.span[1])
    words, scales = pack(codes, zeros.expand(groups), tensors[stored.scale_name].expand(groups))
    assert scales is not None
    return {"weight": words, "weight_scale": scales}
