"""A callback for Lightning."""

from __future__ import annotations

from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer

from .trainer import FollowsTrainer

__all__ = ["LayerscopeCallback"]


class LayerscopeCallback(FollowsTrainer, Callback):  # type: ignore[misc]
    """`Trainer(callbacks=[LayerscopeCallback(path="run")])`. Its steps are `global_step`."""

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        scaler = getattr(trainer.precision_plugin, "scaler", None)
        self._start(pl_module, trainer.optimizers, scaler, trainer.global_step)

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, *args: Any
    ) -> None:
        self._add_loss(outputs.get("loss") if isinstance(outputs, dict) else outputs)
        self._reach(trainer.global_step)

    def on_save_checkpoint(self, *args: Any) -> None:
        self._checkpoint()

    def on_train_end(self, *args: Any) -> None:
        self._stop()

    def on_exception(self, *args: Any) -> None:
        self._stop()
