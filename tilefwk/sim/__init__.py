"""The simulator: it runs a tile program as a device would, checks it, and models its time."""

from tilefwk.sim.execute import run
from tilefwk.sim.timing.profile import Profile
from tilefwk.sim.timing.timer import profile

__all__ = ["Profile", "profile", "run"]
