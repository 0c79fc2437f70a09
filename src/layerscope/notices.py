"""Warnings. Watching never raises into the training, so this is how it reports trouble."""

import warnings


def warn(message: str) -> None:
    warnings.warn(f"layerscope: {message}", RuntimeWarning, stacklevel=2)


def first_line(error: BaseException) -> str:
    return next(iter(str(error).splitlines()), "") or type(error).__name__


def report_damage(file: object, error: BaseException) -> None:
    warn(f"leaving out {file}, which is damaged: {first_line(error)}")
