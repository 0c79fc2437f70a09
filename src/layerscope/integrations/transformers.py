"""A callback for the Hugging Face Trainer."""

from __future__ import annotations

import inspect
from typing import Any

from transformers import Trainer, TrainerCallback

from .trainer import FollowsTrainer

__all__ = ["LayerscopeCallback"]


class LayerscopeCallback(FollowsTrainer, TrainerCallback):
    """`Trainer(callbacks=[LayerscopeCallback(path="run")])`. Its steps are `global_step`."""

    _guarded: tuple[Trainer, str] | None = None

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        optimizer = kwargs["optimizer"]
        self._start(
            kwargs["model"], optimizer, getattr(optimizer, "scaler", None), state.global_step
        )
        self._guard()

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._reach(state.global_step)

    def on_save(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._checkpoint()

    def on_train_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._stop()

    def _guard(self) -> None:
        """The Trainer has no event for an exception, and does not tell callbacks who it is. So it
        is found among the callers, and its epoch, or in older releases its step, is wrapped.
        """
        callers = (info.frame.f_locals.get("self") for info in inspect.stack(0))
        trainer = next((caller for caller in callers if isinstance(caller, Trainer)), None)
        name = "_run_epoch" if hasattr(trainer, "_run_epoch") else "training_step"
        if trainer is None or name in vars(trainer):
            return
        inner = getattr(trainer, name)

        def guarded(*args: Any, **kwargs: Any) -> Any:
            try:
                return inner(*args, **kwargs)
            except BaseException:
                self._stop()
                raise

        setattr(trainer, name, guarded)
        self._guarded = trainer, name

    def _stop(self) -> None:
        if self._guarded:
            delattr(*self._guarded)
            self._guarded = None
        super()._stop()
