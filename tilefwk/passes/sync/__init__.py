"""Flags and barriers: between stages, between pipes, and within a pipe."""
