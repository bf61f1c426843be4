"""The processes that train one network together under ``torchrun``."""

import os
from typing import Any, TypeVar

import torch
from torch import Tensor, distributed, nn

Value = TypeVar("Value")


class Team:
    """Every process draws the same batch, encodes its share, and takes the loss of the whole.

    A process on its own is a team of one.
    """

    def __init__(self, device: torch.device) -> None:
        self.rank, self.size, self.device = 0, 1, device
        if not distributed.is_available():
            return
        if (
            distributed.is_torchelastic_launched()
            and device.type == "cuda"
            and device.index is None
        ):
            self.device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
            torch.cuda.set_device(self.device)
        if distributed.is_torchelastic_launched() and not distributed.is_initialized():
            distributed.init_process_group("nccl" if device.type == "cuda" else "gloo")
        if distributed.is_initialized():
            self.rank, self.size = distributed.get_rank(), distributed.get_world_size()

    def agree(self, value: Value) -> Value:
        """The first process's value. Clocks and rounding differ, and decisions must not."""
        box: list[Any] = [value]
        if self.size > 1:
            distributed.broadcast_object_list(box)
        return box[0]

    def wrap(self, model: nn.Module) -> nn.Module:
        if self.size == 1:
            return model
        return nn.parallel.DistributedDataParallel(
            model, broadcast_buffers=False, find_unused_parameters=True
        )

    def share(self, n_rows: int) -> slice:
        return slice(n_rows * self.rank // self.size, n_rows * (self.rank + 1) // self.size)

    def gather(self, own: Tensor, n_rows: int) -> Tensor:
        """All the encodings, with a gradient that makes DDP's mean the sum over the shares."""
        if self.size == 1:
            return own
        whole, share = own.new_zeros(n_rows, own.shape[1]), self.share(n_rows)
        whole[share] = own.detach()
        distributed.all_reduce(whole)
        own.register_hook(lambda gradient: gradient * self.size)
        return torch.cat([whole[: share.start], own, whole[share.stop :]])

    def align(self, module: nn.Module) -> None:
        """Give every process the first one's weights and batch statistics."""
        for tensor in module.state_dict().values() if self.size > 1 else ():
            distributed.broadcast(shared := tensor.contiguous(), 0)
            tensor.copy_(shared)
