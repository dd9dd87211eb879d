"""How many cycles a step holds its pipe when it has the core to itself."""

from __future__ import annotations

import ast
from functools import lru_cache

from tilefwk.dtypes import float32
from tilefwk.ir.tile import Layout
from tilefwk.sim.steps import Kind, Step
from tilefwk.sim.timing.vector import expand, matrices, vector_cycles
from tilefwk.symbolic import Expr, align_up, to_python
from tilefwk.target import BLOCK_BYTES, FRACTAL_ROWS, Pipe, Rates, Space
from tilefwk.target.isa.record import Role, Traversal


def cycles(step: Step, rates: Rates) -> float:
    """For a transfer, only what its on-chip end needs. For a cross-core flag, how long it takes to arrive."""
    if not step.tiles:
        return {Kind.READ: rates.scalar_hit_cycles, Kind.CROSS_SET: rates.cross_flag_latency}.get(step.kind, 0)
    result = step.tiles[0].placement
    if step.pipe is Pipe.V:
        return vector_cycles(step, rates)
    if step.pipe is Pipe.M:
        return rates.matmul_cycles + _cube_cycles(step, rates)
    if step.pipe is Pipe.MTE1:
        rate = {Space.L0A: rates.l0a_rate, Space.L0B: rates.l0b_rate}.get(step.tiles[0].space or Space.BIAS)
        slowdown = step.record.cost.slowdown(*step.arguments[2:]) if step.record and step.record.cost.slowdown else 1
        return rates.extract_cycles + slowdown * result.nbytes / (rate or rates.bias_rate)
    if step.pipe is Pipe.FIX:
        sums = next(tile.placement for tile in step.tiles if tile.space is Space.L0C)
        rows = sums.rows if step.window else result.rows
        rows = align_up(rows, FRACTAL_ROWS) if step.tiles[0].space is Space.L1 else rows  # L1 gets whole fractals.
        row = sums.cols * sums.dtype.itemsize / rates.l0c_drain_rate
        return rates.l0c_drain_cycles + rows * max(row, rates.l0c_row_cycles)
    if step.window:
        return rates.transfer_cycles * _instructions(step)
    return rates.transfer_cycles + _filled_bytes(step) / rates.l1_fill_rate


def burst_cycles(step: Step, rates: Rates) -> float:
    """What a transfer takes beyond its bytes. The header asks for a burst for each row, even with no gaps."""
    assert step.window
    window = step.window.placement
    if window.layout is not Layout.ND:
        return window.footprint.runs * rates.row_cycles
    is_ragged = step.window.role is not Role.READ and window.cols * window.dtype.itemsize % BLOCK_BYTES
    return window.rows * (rates.ragged_store_cycles if is_ragged else rates.row_cycles)


def issue_cycles(step: Step, rates: Rates) -> tuple[float, float]:
    """What the scalar unit takes to queue a step's first hardware instruction, and then the rest."""
    if not step.tiles:
        return rates.sync_cycles, 0
    first = rates.issue_cycles + (2 * rates.sync_cycles if step.pipe is Pipe.V and expand(step).is_masked else 0)
    return first, (_instructions(step) - 1) * (rates.issue_cycles + rates.add_cycles + rates.branch_cycles)


def _instructions(step: Step) -> int:
    if step.pipe is Pipe.V:
        return expand(step).instructions
    if step.window and step.record and step.record.cost.traversal is Traversal.ROWS:
        return step.window.placement.rows
    return 1


def arithmetic_cycles(expr: Expr, rates: Rates) -> float:
    """What the scalar unit takes over an expression as it is written, with nothing hoisted or shared."""
    return 0 if isinstance(expr, int) else sum(getattr(rates, rate) for rate in _scalar_operations(expr))


@lru_cache(4096)
def _scalar_operations(expr: Expr) -> tuple[str, ...]:
    """The field of `Rates` for each operation."""
    found = []
    for node in ast.walk(ast.parse(to_python(expr, lambda _: "x"), mode="eval")):
        match node:
            case ast.BinOp(_, ast.Mult() | ast.FloorDiv() | ast.Mod(), ast.Constant(int(n))) if n.bit_count() == 1:
                found.append("add_cycles")
            case ast.BinOp(_, ast.Mult()):
                found.append("multiply_cycles")
            case ast.BinOp(_, ast.FloorDiv() | ast.Mod(), divisor):
                found.append("constant_divide_cycles" if isinstance(divisor, ast.Constant) else "divide_cycles")
            case ast.Call(args=parts) | ast.BoolOp(values=parts):
                found += ["add_cycles"] * (len(parts) - 1)
            case ast.BinOp() | ast.UnaryOp() | ast.Compare() | ast.IfExp():
                found.append("add_cycles")
    return tuple(found)


def _filled_bytes(step: Step) -> int:
    tile = step.tiles[0].placement
    rows, cols = step.arguments[-1] if step.record and step.record.takes_valid else (0, 0)
    return tile.nbytes - int(rows * cols) * tile.dtype.itemsize


def _cube_cycles(step: Step, rates: Rates) -> int:
    """The cube multiplies one pair of fractals a cycle, but for float32."""
    a, b = step.tiles[1].placement, step.tiles[2].placement
    pairs = -(-a.rows // FRACTAL_ROWS) * -(-b.rows // FRACTAL_ROWS) * (a.cols // a.width)
    return pairs * (rates.float32_cube_cycles if a.dtype is float32 else 1)


def operations(step: Step) -> int:
    """The arithmetic that a step does: two for each product that the cube sums, one for each element of a vector."""
    if step.pipe is Pipe.M and step.record:
        return 2 * step.tiles[0].placement.rows * step.tiles[0].placement.cols * step.depth * step.record.packing
    if step.pipe is Pipe.V and step.record and not step.record.moves_only:
        return max(matrix.rows * matrix.cols for matrix in matrices(step))
    return 0
