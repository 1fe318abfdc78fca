"""Run in a test's server, so that copying a tensor that begins with `MARK` fails."""

MARK = 12288.0


def install():
    import torch

    copy = torch.Tensor.copy_

    def failing(tensor, source, *args, **kwargs):
        if source.numel() and source.flatten()[0] == MARK:
            raise RuntimeError("the device is gone")
        return copy(tensor, source, *args, **kwargs)

    torch.Tensor.copy_ = failing


if __name__ == "__main__":
    install()
