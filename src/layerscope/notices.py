"""Warnings. Watching never raises into the training, so this is how it reports trouble."""

import warnings


def warn(message: str) -> None:
    warnings.warn(f"layerscope: {message}", RuntimeWarning, stacklevel=2)


def first_line(error: BaseException) -> str:
    return next(iter(str(error).splitlines()), "") or type(error).__name__
