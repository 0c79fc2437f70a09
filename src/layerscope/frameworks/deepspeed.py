"""The adapter for DeepSpeed: steps, loss scale, and the flat shards of ZeRO stages 1, 2 and 3."""

from __future__ import annotations

import sys
from collections.abc import Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.optim import Optimizer

from ..caching import cached_property
from ..data.regions import Region
from ..data.sites import CLIPPED
from ..hooks import patches
from ..hooks.optimizers import float_step_arguments, innermost_optimizer
from ..kernels.torch_private import loss_scale, unobserved
from .base import BACKWARD, NOTHING, BackwardPasses, Framework, Slice, Slices, Step


class DeepSpeed(Framework):
    """The adapter for a `DeepSpeedEngine`."""

    name = "DeepSpeed"
    reports_steps = hides_gradients = True
    _scale: float | None = None  # the loss scale at the last refresh

    def refresh(self) -> None:
        engine = self.owner
        if stage := engine.zero_optimization_stage():
            self.name, self.is_sharded = f"DeepSpeed ZeRO-{int(stage)}", True
        zero = engine.optimizer
        scaler = engine.torch_autocast_z0_gradscaler or getattr(
            zero, "torch_autocast_gradscaler", None
        )
        if scaler:
            with unobserved():
                scaler.scale(torch.ones((), device=engine.device))  # creates the scaler's scale
            self.loss_scale = loss_scale(scaler)
        elif (scale := self._current_scale()) != self._scale:
            with unobserved():
                if self.loss_scale is None:
                    self.loss_scale = torch.empty((), dtype=torch.float32, device=engine.device)
                self.loss_scale.fill_(scale if scale and self._scales_losses else 1)
            self._scale = scale

    def optimizers(self) -> list[Optimizer]:
        zero = self.owner.optimizer
        inner = innermost_optimizer(zero), getattr(zero, "backup_optimizer", None)
        return [optimizer for optimizer in inner if isinstance(optimizer, Optimizer)]

    def unscaled(self, loss: Tensor) -> Tensor:
        return super().unscaled(loss) / self.owner.gradient_accumulation_steps()

    def spoils_gradients(self) -> bool:
        if self._uses_muon():
            self.not_recorded["weight_gradient"] = "ZeRO replaces the gradients by Muon's updates"
        elif self._current_scale() != self._scale:
            self.not_recorded["weight_gradient"] = (
                "only in steps that raise the loss scale, where DeepSpeed divides by the new scale"
            )
        else:
            return False
        return True

    def gradient_divisor(self, optimizer: Optimizer) -> Tensor | None:
        """Return the divisor that ZeRO-3's CPU Adam will apply, if any.

        ZeRO-3 leaves unscaling and clipping to that optimizer, which multiplies by a factor.
        """
        factor = float_step_arguments(optimizer).get("grad_scale")
        return torch.tensor(1 / factor, dtype=torch.float32, device="cpu") if factor else None

    def slices(self) -> Slices:
        engine, zero = self.owner, self.owner.optimizer
        found: Slices
        if engine.zero_optimization_stage() == 3:
            found = dict(self._zero3_slices())
        elif hasattr(zero, "fp32_groups"):  # half precision, with one copy for each parameter
            pairs = map(zip, zero.fp16_groups, zero.fp32_groups)
            found = {id(p): Slice(copy, Region.of(p.shape)) for group in pairs for p, copy in group}
        elif hasattr(zero, "fp16_groups"):  # half precision, with one flat copy for each group
            found = dict(_flat_copy_slices(zero.fp16_groups, zero.fp32_groups_flat))
        elif hasattr(zero, "bf16_groups"):
            found = dict(_zero12_slices(zero.bf16_groups, zero.fp32_groups_flat_partition))
        elif engine.zero_optimization_stage() and self.optimizers():
            found = dict(_zero12_slices(zero.bit16_groups, zero.single_partition_of_fp32_groups))
        else:
            found = {}
        for parameter in filter(self._is_model_parallel, self.parameters()):
            self.not_recorded["some parameters"] = "DeepSpeed's tensor or expert parallelism"
            found[id(parameter)] = Slice(parameter, Region.of(parameter.shape), NOTHING)
        return found

    def passes_of(self, args: Any, kwargs: Any) -> BackwardPasses:
        """Describe a call of `engine.backward`.

        The argument names are listed here because a decorator hides the method's signature.
        """
        given = dict(zip(("loss", "retain_graph", "scale_wrt_gas"), args, strict=False)) | kwargs
        shares = self.owner.gradient_accumulation_steps() if given.get("scale_wrt_gas", True) else 1
        with unobserved():
            return BackwardPasses(given["loss"], [given["loss"].detach().float() / shares])

    def read_results(self, step: Step) -> None:
        """Fill in `step` from the engine, after the optimizer step."""
        engine = self.owner
        step.number, step.is_skipped = engine.global_steps - 1, not engine.was_step_applied()
        # After a skipped step, ZeRO-3 still has the norm of the step before.
        step.norm = None if step.is_skipped else engine.get_global_grad_norm()
        if getattr(engine.optimizer, "torch_autocast_gradscaler", None):
            self.not_recorded[CLIPPED] = "ZeRO does not divide it by torch_autocast's loss scale"
            step.norm = None

    @cached_property
    def _scales_losses(self) -> bool:
        """True if the engine applies the loss scale. Some releases fail to do so without ZeRO."""
        engine = self.owner
        if engine.zero_optimization_stage() or not hasattr(type(engine), "scale"):
            return True
        expected = engine._manual_backward_expected
        with torch.enable_grad():
            loss = torch.ones((), device="cpu", requires_grad=True).clone()
            is_scaled = engine.scale(loss) is not loss
        engine._manual_backward_expected = expected
        return is_scaled

    def _current_scale(self) -> float | None:
        zero = self.owner.optimizer
        if getattr(zero, "custom_loss_scaler", False):
            return float(zero.external_loss_scale)
        return float(zero.loss_scale) if self.owner.fp16_enabled() and self.optimizers() else None

    def _uses_muon(self) -> bool:
        return self.is_sharded and any(
            "Muon" in type(optimizer).__name__ for optimizer in self.optimizers()
        )

    def _is_model_parallel(self, parameter: Any) -> bool:
        """Return whether tensor or expert parallelism splits this parameter across ranks.

        Other ranks then hold different values under the same name.
        """
        if getattr(parameter, "allreduce", True) is False:
            groups = sys.modules["deepspeed.utils.groups"]
            return groups._get_expert_parallel_world_size(parameter.group_name) > 1
        return getattr(parameter, "tensor_model_parallel", False) and self.owner.mp_world_size > 1

    def _zero3_slices(self) -> Iterator[tuple[int, Slice]]:
        """Yield the slices of ZeRO-3, which splits every parameter into equal, padded shards."""
        zero = self.owner.optimizer
        if getattr(zero, "swap_optimizer", False):
            self.not_recorded["weight"] = "ZeRO keeps the weights on NVMe between steps"
        trained = {id(p) for group in getattr(zero, "fp16_groups", ()) for p in group}
        parameter: Any
        for parameter in self.parameters():
            holder, start, share = parameter.ds_tensor, 0, parameter.partition_numel()
            if id(parameter) in trained:
                group, start, _ = zero.grad_position[zero.get_param_id(parameter)]
                holder = zero.fp32_partitioned_groups_flat[group]
            first = dist.get_rank(parameter.ds_process_group) * share
            length = min(max(parameter.ds_numel - first, 0), share) * holder.is_floating_point()
            region = Region.of(parameter.ds_shape, first)
            yield id(parameter), Slice(holder, region, slice(start, start + length))


def _zero12_slices(groups: Any, flat_shards: Any) -> Iterator[tuple[int, Slice]]:
    """Yield the slices of ZeRO 1 and 2, which cut a whole flattened group into shards."""
    for group, flat in zip(groups, flat_shards, strict=True):
        for parameter in group:
            first, span = 0, NOTHING
            if (mapping := parameter._hp_mapping) is not None:
                first, address = mapping.lp_fragment_address.start, mapping.hp_fragment_address
                span = slice(address.start, address.start + address.numel)
            yield id(parameter), Slice(flat, Region.of(parameter.shape, first), span)


def _flat_copy_slices(groups: Any, flat_copies: Any) -> Iterator[tuple[int, Slice]]:
    """Yield the slices of groups whose parameters lie one after another in a flat copy."""
    for group, flat in zip(groups, flat_copies, strict=True):
        stop = 0
        for parameter in group:
            start, stop = stop, stop + parameter.numel()
            yield id(parameter), Slice(flat, Region.of(parameter.shape), slice(start, stop))


def found(model: nn.Module, optimizers: Sequence[Any]) -> Iterator[Framework]:
    """Yield an adapter for each DeepSpeed engine in the model."""
    engine = getattr(sys.modules["deepspeed.runtime.engine"], "DeepSpeedEngine", ())
    return (DeepSpeed.of(module) for module in model.modules() if isinstance(module, engine))


def install() -> None:
    """Patch the engine, so that it reports its forward passes, backward passes and steps."""
    patches.wrap("DeepSpeed", _forward, _backward, _step)


def _forward(forward: Any, engine: Any, /, *args: Any, **kwargs: Any) -> Any:
    DeepSpeed.of(engine).announce()
    return forward(engine, *args, **kwargs)


def _backward(backward: Any, engine: Any, /, *args: Any, **kwargs: Any) -> Any:
    (framework := DeepSpeed.of(engine)).announce()
    passes = framework.attempt(framework.passes_of, args, kwargs) if BACKWARD.subscribers else None
    with BACKWARD.entered(passes or BackwardPasses(losses=[None])):
        return backward(engine, *args, **kwargs)


def _step(take_step: Any, engine: Any, /, *args: Any, **kwargs: Any) -> Any:
    with (framework := DeepSpeed.of(engine)).stepping() as step:
        result = take_step(engine, *args, **kwargs)
        framework.attempt(framework.read_results, step)
    return result
