"""This module runs networks on a device, and seeds torch's random numbers."""

import copy
import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import nn

from metriclearn._threads import row_blocks
from metriclearn._typing import Array
from metriclearn.deep._loading import data_loader
from metriclearn.deep._readers.samples import BatchLoader

CPU = torch.device("cpu")
_random_lock = threading.RLock()
_copies: WeakKeyDictionary[nn.Module, tuple[Any, nn.Module]] = WeakKeyDictionary()


def _after_fork() -> None:
    global _random_lock
    _random_lock = threading.RLock()
    # A child waits for ever on its parent's OpenMP threads, which it does not have.
    torch.set_num_threads(1)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)


def supports_bfloat16(device: torch.device) -> bool:
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return device.type == "cpu" and torch.cpu._is_avx512_bf16_supported()


def to_device(batch: Any, device: torch.device) -> Any:
    if type(batch) is dict:
        return {name: to_device(part, device) for name, part in batch.items()}
    if type(batch) in (tuple, list):
        return type(batch)(to_device(part, device) for part in batch)
    if isinstance(batch, torch.Tensor) and (batch.device.type, device.type) != ("cpu", "cpu"):
        return batch.to(device, torch.float32 if batch.dtype == torch.float64 else None)
    return batch


def copy_on(network: nn.Module, device: torch.device) -> nn.Module:
    """Return the network on a device. Fitted networks stay on the CPU, to unpickle anywhere."""
    if device.type == "cpu":
        return network
    # A fused optimiser changes weights and not their versions, and inference tensors have none.
    stamp = [device, *(getattr(part, "mirror", None) for part in network.modules())]
    stamp += [
        (each.data_ptr(), each.is_inference() or each._version, each.sum().item())
        for each in network.state_dict().values()
    ]
    if network not in _copies or _copies[network][0] != stamp:
        _copies[network] = stamp, copy.deepcopy(network).to(device)
    return _copies[network][1]


@torch.no_grad()
def embed(
    network: nn.Module,
    loader: BatchLoader,
    device: torch.device,
    size: int,
    rows: Array | None = None,
    n_workers: int = 0,
) -> Array:
    """Run a network that is in evaluation mode over a loader, in batches of ``size``."""
    rows = np.arange(loader.n_rows) if rows is None else rows
    embeddings = np.empty((0, 0), np.float32)
    blocks = list(row_blocks(len(rows), size))
    keys = [rows[block] for block in blocks]
    batches = data_loader(loader.take, keys, n_workers if len(keys) > 1 else 0)
    for block, batch in zip(blocks, batches, strict=True):
        outputs = network(to_device(batch, device))
        if not isinstance(outputs, torch.Tensor) or outputs.shape[:1] != rows[block].shape:
            raise ValueError("The network must return one tensor, with a row for each sample.")
        outputs = outputs.reshape(len(outputs), -1)
        if block.start == 0:
            embeddings = np.empty((len(rows), outputs.shape[1]), np.float32)
        embeddings[block] = outputs.float().cpu().numpy()
    return embeddings


@contextmanager
def seeded(generator: np.random.Generator, device: torch.device, stream: int = 0) -> Iterator[None]:
    """Seed torch's global generators, which dropout has to use, and put them back afterwards.

    The lock keeps fits in other threads from drawing in between.
    """
    seed = int(generator.integers(2**63)) + stream
    devices = [] if device.type == "cpu" else [device]
    with _random_lock, torch.random.fork_rng(devices, device_type=device.type):
        torch.default_generator.manual_seed(seed)
        if devices:
            state = torch.Generator(device).manual_seed(seed).get_state()
            torch.get_device_module(device).set_rng_state(state, device)
        yield
