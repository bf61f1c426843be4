"""This module coordinates the processes that train one network under ``torchrun``."""

import os
from typing import Any, TypeVar

import torch
from torch import Tensor, distributed, nn

Value = TypeVar("Value")


class ProcessGroup:
    """A process group shards each batch, and gathers the embeddings for a loss over all of it.

    Without ``torchrun`` the group has one process, and its methods change nothing.
    """

    def __init__(self, device: torch.device) -> None:
        self.rank, self.world_size, self.device = 0, 1, device
        if not distributed.is_available():
            return
        if (
            distributed.is_torchelastic_launched()
            and device.type == "cuda"
            and device.index is None
        ):
            self.device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
            torch.cuda.set_device(self.device)
        if distributed.is_torchelastic_launched() and device.type == "mps":
            raise ValueError("torch cannot train on 'mps' in several processes. Use device='cpu'.")
        if distributed.is_torchelastic_launched() and not distributed.is_initialized():
            distributed.init_process_group("nccl" if device.type == "cuda" else "gloo")
        if distributed.is_initialized():
            self.rank, self.world_size = distributed.get_rank(), distributed.get_world_size()

    def broadcast(self, value: Value) -> Value:
        """Return rank 0's value. Clocks and rounding differ, and decisions must not."""
        box: list[Any] = [value]
        if self.world_size > 1:
            distributed.broadcast_object_list(box)
        return box[0]

    def wrap(self, model: nn.Module) -> nn.Module:
        if self.world_size == 1:
            return model
        return nn.parallel.DistributedDataParallel(model, find_unused_parameters=True)

    def shard(self, n_rows: int) -> slice:
        return slice(
            n_rows * self.rank // self.world_size, n_rows * (self.rank + 1) // self.world_size
        )

    def all_gather(self, own: Tensor, n_rows: int) -> Tensor:
        """Return all ranks' embeddings, with a gradient that turns DDP's mean into a sum."""
        if self.world_size == 1:
            return own
        whole, shard = own.new_zeros(n_rows, own.shape[1]), self.shard(n_rows)
        whole[shard] = own.detach()
        distributed.all_reduce(whole)
        if own.requires_grad:  # which frozen features do not
            own.register_hook(lambda gradient: gradient * self.world_size)
        return torch.cat([whole[: shard.start], own, whole[shard.stop :]])

    def broadcast_state(self, module: nn.Module) -> None:
        """Give every process rank 0's weights and batch statistics."""
        for tensor in module.state_dict().values() if self.world_size > 1 else ():
            distributed.broadcast(shared := tensor.contiguous(), 0)
            tensor.copy_(shared)
