"""The graph's primitive ops. Each record holds its type rule and its NumPy reference.

Nothing here broadcasts or promotes by itself, and sizes that must agree are taken from the first input: whoever builds
the graph adds the guards. Everything else, tanh or attention alike, is written in terms of these.
"""

import inspect

from tilefwk.ir.graph.ops.base import *  # noqa: F403
from tilefwk.ir.graph.ops.convolution import *  # noqa: F403
from tilefwk.ir.graph.ops.elementwise import *  # noqa: F403
from tilefwk.ir.graph.ops.index_maps import *  # noqa: F403
from tilefwk.ir.graph.ops.lookups import *  # noqa: F403
from tilefwk.ir.graph.ops.ordering import *  # noqa: F403
from tilefwk.ir.graph.ops.products import *  # noqa: F403
from tilefwk.ir.graph.ops.reductions import *  # noqa: F403
from tilefwk.ir.graph.ops.sources import *  # noqa: F403

# Each by its name in the stored text.
OPS = {
    name.lower(): op
    for name, op in sorted(globals().items())
    if inspect.isclass(op) and issubclass(op, Op) and not inspect.isabstract(op)  # noqa: F405
}
