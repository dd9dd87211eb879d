"""The graph IR: its nodes, its ops, what they mean, and its verifier."""

from tilefwk.ir.graph.nodes import *  # noqa: F403
