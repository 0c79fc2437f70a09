"""The adapters for Megatron Core: model chunks, schedules, and plain or distributed optimizers."""

from __future__ import annotations

import contextlib
import inspect
import sys
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils.weak import WeakIdKeyDictionary

from ..data.regions import Region
from ..hooks import patches
from ..hooks.selection import unwrapped
from ..kernels.torch_private import unobserved
from .base import BACKWARD, NOTHING, BackwardPasses, Framework, Slice, Slices, Step

_NAME = "Megatron Core"
# A schedule may free the memory of a loss before its backward pass, so we keep a copy of each.
_losses = WeakIdKeyDictionary()


class Chunk(Framework):
    """The adapter for a model chunk: the module that runs one (virtual) pipeline stage.

    The adapter reports the stage's index, its parameter shards, and the layers to leave unhooked.
    """

    name, hides_gradients = _NAME, True

    def refresh(self) -> None:
        config = self.owner.config
        virtual_stages = config.virtual_pipeline_model_parallel_size or 1
        self.stage_count = config.pipeline_model_parallel_size * virtual_stages
        if config.tensor_model_parallel_size > 1:
            group = _parallel_state().get_tensor_model_parallel_group()
            self.tensor_parallel_ranks = frozenset(dist.get_process_group_ranks(group))
        if config.calculate_per_token_loss or config.context_parallel_size > 1:
            self.loss_problem = "Megatron normalizes the loss later, over the tokens of all ranks"
        if config.expert_model_parallel_size > 1:
            self.not_recorded["the experts"] = "ranks hold different experts under the same names"
        if self._graphed_layers():
            self.not_recorded["the layers in CUDA graphs"] = "Megatron's graphs refuse hooks"

    def stages(self) -> Mapping[int, nn.Module]:
        if self.stage_count == 1:
            return {}
        virtual_stage = getattr(self.owner, "vp_stage", None) or 0
        ranks = self.owner.config.pipeline_model_parallel_size
        return {
            virtual_stage * ranks + _parallel_state().get_pipeline_model_parallel_rank(): self.owner
        }

    def names_in_stage(self, modules: dict[str, nn.Module]) -> dict[str, nn.Module]:
        """Rename layers by their index in the whole model, since each stage counts from 0."""
        names: dict[str, str] = {}
        for name, module in modules.items():
            parent, _, key = name.rpartition(".")
            if parent.endswith("layers") and isinstance(getattr(module, "layer_number", 0.0), int):
                key = str(module.layer_number - 1)  # type: ignore[operator]
            names[name] = f"{names[parent]}.{key}" if parent else key
        return {names[name]: module for name, module in modules.items()}

    def refusing_hooks(self) -> Collection[nn.Module]:
        """Return the layers in CUDA graphs, and under expert parallelism also the experts."""
        experts = []
        if self.owner.config.expert_model_parallel_size > 1:
            experts = [m for name, m in self.owner.named_modules() if name.endswith(".experts")]
        return self._graphed_layers() + experts

    def slices(self) -> Slices:
        return {id(p): _slice(p, p) for p in self.parameters()}

    def _graphed_layers(self) -> list[nn.Module]:
        """Return the layers that Megatron runs in CUDA graphs."""
        if getattr(self.owner.config, "cuda_graph_impl", "none") == "none":
            return []
        attributes = "cudagraph_manager", "cuda_graphs"
        return [
            m
            for m in self.owner.modules()
            if any(hasattr(m, attribute) for attribute in attributes)
        ]


class Optimizers(Framework):
    """The adapter for a `MegatronOptimizer`, which may be a chain of several optimizers."""

    name, reports_steps, hides_gradients = _NAME, True, True

    def refresh(self) -> None:
        config = self.owner.config
        self.is_sharded = config.use_distributed_optimizer
        if any(getattr(member, "grad_scaler", None) for member in self._members()):
            self.loss_scale = self.owner.get_loss_scale()

    def parameters(self) -> Collection[Tensor]:
        return [
            parameter for member in self._members() for parameter, _, _ in _stepped_tensors(member)
        ]

    def optimizers(self) -> list[Optimizer]:
        return [member.optimizer for member in self._members()]

    def slices(self) -> Slices:
        if self.owner.config.use_precision_aware_optimizer_no_fp8_or_ds_fp8:
            self.not_recorded["weight_gradient"] = "Megatron's precision-aware optimizer hides them"
        held = (entry for member in self._members() for entry in _stepped_tensors(member))
        return {id(p): _slice(p, holder, first) for p, holder, first in held}

    def read_results(self, step: Step, results: Any) -> None:
        """Fill in `step` from the return value of the optimizer's `step()`."""
        is_applied, norm, _ = results
        step.is_skipped = not is_applied
        # A `ChainedOptimizer` always computes the norm. Others return 0 if clipping is off.
        is_computed = hasattr(self.owner, "chained_optimizers") or self.owner.config.clip_grad > 0
        step.norm = norm if is_computed else None

    def _members(self) -> list[Any]:
        """Return the optimizers in the chain, with nested chains flattened and stubs omitted."""
        members = [self.owner]
        while any(hasattr(member, "chained_optimizers") for member in members):
            members = [
                m for member in members for m in getattr(member, "chained_optimizers", [member])
            ]
        return [member for member in members if not member.is_stub_optimizer]


def _stepped_tensors(optimizer: Any) -> Iterator[tuple[Any, Tensor | None, int]]:
    """Yield `(parameter, holder, offset)` for each parameter of a Megatron optimizer.

    The holder is the tensor that the optimizer updates: the parameter, its float32 copy, or this
    rank's shard of either. It is None if this rank has no shard. The offset is the index of the
    holder's first element in the flattened parameter.
    """
    if hasattr(optimizer, "gbuf_ranges"):
        copies = optimizer.shard_fp32_from_float16_groups
        if optimizer.config.use_precision_aware_optimizer_no_fp8_or_ds_fp8:
            copies = optimizer.shard_float16_groups
        groups = optimizer.model_float16_groups + optimizer.model_fp32_groups
        pairs = map(zip, groups, copies + optimizer.shard_fp32_groups)
        shards = {id(parameter): shard for group in pairs for parameter, shard in group}
        for parameter in (p for buffer in optimizer.buffers for p in buffer.params):
            if id(parameter) in shards:
                first = optimizer._get_model_param_range_map(parameter)["param"].start
                yield parameter, shards[id(parameter)], first
            else:
                yield parameter, None, 0
    elif hasattr(optimizer, "float16_groups"):
        groups = optimizer.float16_groups + optimizer.fp32_from_fp32_groups
        copies = optimizer.fp32_from_float16_groups + optimizer.fp32_from_fp32_groups
        yield from ((p, copy, 0) for group in map(zip, groups, copies) for p, copy in group)
    else:
        yield from ((parameter, parameter, 0) for parameter in optimizer.get_parameters())


def _slice(parameter: Any, holder: Tensor | None, first: int = 0) -> Slice | None:
    """Return this rank's slice of a parameter, allowing for tensor and expert parallelism.

    `holder` and `first` are the holder and the offset from `_stepped_tensors`. Return None for a
    duplicate of a parameter that is recorded on another stage.
    """
    if getattr(parameter, "shared", False):  # the last stage's copy of tied embeddings
        return None
    state, region = _parallel_state(), Region.of(parameter.shape, first)
    is_expert = getattr(parameter, "allreduce", True) is False  # only with expert parallelism
    ranks = state.get_tensor_model_parallel_world_size()
    if getattr(parameter, "tensor_model_parallel", False) and ranks > 1:
        rank, dim = state.get_tensor_model_parallel_rank(), parameter.partition_dim
        shape, corner = list(parameter.shape), [0] * parameter.ndim
        shape[dim], corner[dim] = ranks * shape[dim], rank * shape[dim]
        is_box = parameter.partition_stride == 1  # otherwise the ranks' shards are interleaved
        region = region._replace(
            shape=tuple(shape), corner=tuple(corner) if is_box else None, block=rank
        )
    if holder is None or is_expert:
        empty = torch.empty(0, dtype=torch.float32, device="cpu", requires_grad=True)
        return Slice(empty, region, NOTHING)
    return Slice(holder, region)


def _parallel_state() -> Any:
    return sys.modules["megatron.core.parallel_state"]


def _is_megatron_instance(thing: Any, module: str, name: str) -> bool:
    """Check `isinstance` against a Megatron class, without importing its module."""
    return isinstance(thing, getattr(sys.modules.get(f"megatron.core.{module}"), name, ()))


def _is_optimizer(thing: Any) -> bool:
    return _is_megatron_instance(thing, "optimizer.optimizer", "MegatronOptimizer")


def found(model: nn.Module, optimizers: Sequence[Any]) -> Iterator[Framework]:
    """Yield an adapter for each Megatron model chunk and each Megatron optimizer."""
    if _is_megatron_instance(model := unwrapped(model), "transformer.module", "MegatronModule"):
        yield Chunk.of(model)
    else:
        for child in model.children():
            yield from found(child, ())
    yield from map(Optimizers.of, filter(_is_optimizer, optimizers))


def install() -> None:
    """Patch Megatron's optimizers and schedules, so that they report steps and losses."""
    # The wrappers are in the order of the functions in `patches.py`. Three classes define `step`.
    patches.wrap("Megatron's optimizers", _after_init, _scale_loss, _step, _step, _step)
    patches.wrap("Megatron's schedules", _compute_loss, _backward)


def _after_init(init: Any, optimizer: Any, /, *args: Any, **kwargs: Any) -> None:
    """Wrap `ChainedOptimizer.__init__`, to tell the monitors about a chain that is not empty."""
    init(optimizer, *args, **kwargs)
    if getattr(optimizer, "chained_optimizers", True):
        Optimizers.of(optimizer).announce()


def _scale_loss(scale_loss: Any, optimizer: Any, /, *args: Any, **kwargs: Any) -> Any:
    Optimizers.of(optimizer).announce()
    return scale_loss(optimizer, *args, **kwargs)


def _step(take_step: Any, optimizer: Any, /, *args: Any, **kwargs: Any) -> Any:
    with (framework := Optimizers.of(optimizer)).stepping() as step:
        results = take_step(optimizer, *args, **kwargs)
        framework.attempt(framework.read_results, step, results)
    return results


def _compute_loss(compute: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Keep a copy of the last stage's loss, already divided by the number of micro-batches."""
    results = compute(*args, **kwargs)
    with contextlib.suppress(Exception):  # the step then has no loss
        if BACKWARD.subscribers and results[0].requires_grad and results[0].numel() == 1:
            with unobserved():
                _losses[results[0]] = results[0].detach().clone()
    return results


def _backward(backward: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Wrap a schedule's `backward_step`, to report the pass with the loss that was kept for it."""
    passes = BackwardPasses(losses=[None])
    with contextlib.suppress(Exception):
        given = inspect.signature(backward).bind(*args, **kwargs).arguments
        if _is_optimizer(optimizer := getattr(given["config"].grad_scale_func, "__self__", None)):
            Optimizers.of(optimizer).announce()
        root = given["output_tensor"]
        root = root[0] if isinstance(root, list) else root
        passes = BackwardPasses(root, [_losses.pop(root, None)])
    with BACKWARD.entered(passes):
        return backward(*args, **kwargs)
