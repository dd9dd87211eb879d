"""The schedule IR: its nodes, its stages and their plans, its listing and its verifier."""

from tilefwk.ir.schedule.access import *  # noqa: F403
from tilefwk.ir.schedule.nodes import *  # noqa: F403
from tilefwk.ir.schedule.stages import *  # noqa: F403
from tilefwk.ir.schedule.terms import *  # noqa: F403
