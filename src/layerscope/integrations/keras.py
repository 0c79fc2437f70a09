"""`capture` and activation statistics for Keras on TensorFlow, in eager mode."""

from __future__ import annotations

import contextlib
import functools
import os
from collections.abc import Callable, Iterator
from typing import Any

from ..kernels.torch_private import children_by_name, load_compiler

load_compiler()  # first, since some builds of it crash while loading after TensorFlow

# ruff: noqa: E402
import keras
import tensorflow as tf
from tf_hooks import register_forward_hook, register_forward_pre_hook
from torch import nn
from torch.utils.dlpack import from_dlpack

from ..inspection.calls import Capture
from ..inspection.capturing import Keeper
from ..recording import watch as torch_side
from ..recording.monitor import Monitor
from ..recording.selection import select

__all__ = ["capture", "watch"]


def watch(model: keras.Layer, layers: Any = None, **options: Any) -> Monitor:
    """Like `layerscope.watch`, for the activations of Keras layers; by default of all leaves.

    It takes `every`, `bins`, `bins_range` and `path`. Layers are named by their path, joined with
    dots. A pass is in train mode if the model is called with `training=True`.
    """
    named = _named_layers(model)
    chosen = (
        _chosen(named, layers)
        if layers is not None
        else [n for n, one in named.items() if not _children(one)]
    )
    mirror = _mirror(named)
    monitor = torch_side.watch(
        mirror, [_twin(mirror, name) for name in chosen], kinds="activation", **options
    )

    def note_mode(layer: keras.Layer, args: Any, kwargs: dict[str, Any]) -> None:
        mirror.training = bool(kwargs.get("training"))

    def record(name: str, layer: keras.Layer, args: Any, kwargs: Any, output: Any) -> None:
        _twin(mirror, name)(_as_torch(output))

    mirror.training = False
    monitor._handles.append(register_forward_pre_hook(model, _eagerly(note_mode)))
    monitor._handles += [
        register_forward_hook(named[name], _eagerly(functools.partial(record, name)))
        for name in chosen
    ]
    return monitor


@contextlib.contextmanager
def capture(
    model: keras.Layer,
    layers: Any = None,
    path: str | os.PathLike[str] | None = None,
    **options: Any,
) -> Iterator[Capture]:
    """Like `layerscope.capture`, with `inputs`, `outputs`, `max_calls` and `max_bytes`.

    Values are kept as torch tensors, so they can be compared with those of a PyTorch port.
    """
    named = _named_layers(model)
    chosen = list(named) if layers is None else _chosen(named, layers)
    keeper = Keeper(path, **options)

    def before(name: str, layer: keras.Layer, args: Any, kwargs: Any) -> None:
        keeper.begin(name, _as_torch(args), _as_torch(kwargs))

    def after(name: str, layer: keras.Layer, args: Any, kwargs: Any, output: Any) -> None:
        keeper.end(name, _as_torch(output))

    with contextlib.ExitStack() as cleanup:
        cleanup.callback(keeper.close)
        for name in chosen:
            for register, hook in (
                (register_forward_pre_hook, before),
                (register_forward_hook, after),
            ):
                cleanup.callback(
                    register(named[name], _eagerly(functools.partial(hook, name))).remove
                )
        yield keeper.calls


def _eagerly(hook: Callable[..., None]) -> Callable[..., None]:
    @tf.autograph.experimental.do_not_convert
    def checked(layer: keras.Layer, *rest: Any) -> None:
        if tf.executing_eagerly():
            hook(layer, *rest)
        # Keras finds output shapes by a trace of its own, which is no pass of the user's.
        elif not getattr(tf.compat.v1.get_default_graph(), "name", "").startswith("scratch_graph"):
            raise RuntimeError(
                f"layer {layer.name!r} ran on symbolic tensors, which hold no values; compile the "
                "model with run_eagerly=True, and call it outside any tf.function"
            )

    return checked


def _as_torch(value: Any) -> Any:
    def convert(x: Any) -> Any:
        if not isinstance(x, tf.Tensor) or not (x.dtype.is_numeric or x.dtype.is_bool):
            return x
        return from_dlpack(tf.experimental.dlpack.to_dlpack(x))

    return tf.nest.map_structure(convert, value)


def _children(layer: keras.Layer) -> list[keras.Layer]:
    found = layer._flatten_layers(include_self=False, recursive=False)
    return [
        child for child in found if not isinstance(child, keras.layers.InputLayer | keras.Metric)
    ]


def _named_layers(model: keras.Layer) -> dict[str, keras.Layer]:
    if not isinstance(model, keras.Layer):
        raise TypeError(f"expected a Keras model or layer, got {type(model).__name__}")
    named: dict[str, keras.Layer] = {}
    waiting = [("", model)]
    while waiting:
        name, layer = waiting.pop()
        if not any(layer is other for other in named.values()):
            named[name] = layer
            waiting += [
                (f"{name}.{child.name}".lstrip("."), child) for child in _children(layer)[::-1]
            ]
    return named


def _mirror(named: dict[str, keras.Layer]) -> nn.Module:
    """torch modules that pass values through, with the layers' names and class names."""
    twins = {
        name: type(type(layer).__name__, (nn.Identity,), {})() for name, layer in named.items()
    }
    root = twins.pop("")
    children_by_name(root).update(twins)
    return root


def _twin(mirror: nn.Module, name: str) -> Any:
    return children_by_name(mirror)[name] if name else mirror


def _chosen(named: dict[str, keras.Layer], selector: Any) -> list[str]:
    def for_torch(one: Any) -> Any:
        if isinstance(one, str):
            return one
        if isinstance(one, type):
            return lambda name, twin: isinstance(named[name], one)
        if isinstance(one, keras.Layer):
            return lambda name, twin: named[name] is one
        return (
            (lambda name, twin: one(name, named[name]))
            if callable(one)
            else list(map(for_torch, one))
        )

    return list(select(_mirror(named), for_torch(selector)))
