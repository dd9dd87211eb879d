"""Tensors, ops and control flow: what a kernel is written in."""
