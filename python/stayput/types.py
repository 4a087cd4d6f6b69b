"""The name under which Ray's programs annotate refs."""

from ._native import ObjectRef

__all__ = ["ObjectRef"]
