"""Kernels and programs as callables: argument binding, back ends and caches."""
