"""Run in a test's server, so that each CUDA graph starts late, as on a busy card."""

import torch

_CYCLES = 100_000_000  # about 50 ms


def install():
    replay = torch.cuda.CUDAGraph.replay

    def late(graph):
        torch.cuda._sleep(_CYCLES)
        replay(graph)

    torch.cuda.CUDAGraph.replay = late


if __name__ == "__main__":
    install()
