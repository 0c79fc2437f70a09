"""Many ranks: which part of a distributed tensor is this rank's to count, and merging them all."""

from __future__ import annotations

import dataclasses
import functools
import os
import sys
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from ..channels import merge_ranks
from ..history import History
from ..kernels.torch_private import is_tensor_parallel, local_shard
from ..merging import ReplicaFilter, absorb, outline, room_for


def is_running() -> bool:
    return dist.is_available() and dist.is_initialized()


def rank() -> int:
    return dist.get_rank() if is_running() else int(os.environ.get("RANK", 0))


def world_size() -> int:
    return dist.get_world_size() if is_running() else int(os.environ.get("WORLD_SIZE", 1))


def is_dtensor(x: Any) -> bool:
    module = sys.modules.get("torch.distributed.tensor")  # slow to import, and else there is none
    return module is not None and isinstance(x, module.DTensor)


def own_part(x: Any) -> torch.Tensor | None:
    """A DTensor's elements that no other rank counts. For a Partial one this is a collective."""
    from torch.distributed.tensor import Replicate

    coordinate = x.device_mesh.get_coordinate()
    if coordinate is None:
        return None
    if any(placement.is_partial() for placement in x.placements):
        with torch.no_grad():
            x = x.redistribute(
                placements=[Replicate() if p.is_partial() else p for p in x.placements]
            )
    is_copy = any(p.is_replicate() and at for p, at in zip(x.placements, coordinate, strict=True))
    return None if is_copy else local_shard(x)


@functools.cache
def ranks_of(mesh: Any) -> frozenset[int]:
    return frozenset(mesh.mesh.flatten().tolist())


def tensor_parallel_peers(model: nn.Module) -> frozenset[int]:
    """The ranks that work on the same batch as this one, if the model is split so."""
    for module in filter(is_tensor_parallel, model.modules()):
        for parameter in filter(is_dtensor, module.parameters()):
            mesh = parameter.device_mesh  # type: ignore[attr-defined]
            # FSDP puts its own dimensions in front.
            return frozenset(dist.get_process_group_ranks(mesh.get_group(mesh.ndim - 1)))
    return frozenset()


def gather(history_in: Callable[[str | None], History], mode: str | None, group: Any) -> History:
    """Ranks take turns to broadcast, so that none holds more than the result and two histories."""
    mine = history_in(mode)
    if not is_running():
        return mine
    if dist.get_rank(group) < 0:
        raise ValueError("this rank is not in the group that it was asked to gather")

    def from_all(value: Any) -> list[Any]:
        values = [None] * dist.get_world_size(group)
        dist.all_gather_object(values, value, group)
        return values

    if mode is None:
        modes = from_all(mine.mode if mine else None)
        mode = "eval" if "eval" in modes and "train" not in modes else "train"
        mine = mine if mine.mode == mode else history_in(mode)
    outlines = from_all(outline(mine))
    merged, replicas = room_for(outlines), ReplicaFilter()
    for turn in range(len(outlines)):
        box: list[Any] = [mine if turn == dist.get_rank(group) else None]
        dist.broadcast_object_list(box, group=group, group_src=turn)
        replicas.erase_replicas(box[0])
        absorb(merged, box[0])
    return dataclasses.replace(merged, channels=merge_ranks(part.channels for part in outlines))
