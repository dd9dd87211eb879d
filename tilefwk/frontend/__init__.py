"""Tensors, ops and control flow: what a kernel is written in."""

from tilefwk.frontend.ops import indexing  # noqa: F401 (provides Tensor's indexing and views)
