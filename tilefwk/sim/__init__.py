"""The simulator: it runs a tile program as a device would, checks it, and models its time."""

from tilefwk.sim.execute import run

__all__ = ["run"]
