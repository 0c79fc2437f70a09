"""A Site that version 0.1.0 pickled is looked up under this module's name."""

from .data.sites import Site as Site
