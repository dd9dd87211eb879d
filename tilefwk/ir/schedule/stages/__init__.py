"""A stage is one iteration space on one kind of core, run as if all its loads came before its stores."""

from tilefwk.ir.schedule.stages.base import *  # noqa: F403
from tilefwk.ir.schedule.stages.convolution import *  # noqa: F403
from tilefwk.ir.schedule.stages.cube import *  # noqa: F403
from tilefwk.ir.schedule.stages.ordering import *  # noqa: F403
from tilefwk.ir.schedule.stages.prefetch import *  # noqa: F403
from tilefwk.ir.schedule.stages.products import *  # noqa: F403
from tilefwk.ir.schedule.stages.unpack import *  # noqa: F403
from tilefwk.ir.schedule.stages.vector import *  # noqa: F403
