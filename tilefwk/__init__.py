"""Compile tensor programs with symbolic shapes to tiled kernels for Ascend NPUs."""
