"""The tile IR: its nodes, what its instructions do, and its verifier."""

from tilefwk.ir.tile.nodes import *  # noqa: F403
from tilefwk.target import Layout as Layout
from tilefwk.target.isa.operands import Tile as Tile
from tilefwk.target.isa.operands import Window as Window
