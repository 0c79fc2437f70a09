"""A History that version 0.1.0 pickled is looked up under this module's name."""

from .data.history import History as History
