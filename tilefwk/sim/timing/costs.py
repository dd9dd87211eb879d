"""How many cycles a step holds its pipe when it has the core to itself."""

from __future__ import annotations

import ast
from functools import lru_cache
from itertools import combinations

from tilefwk.dtypes import float32
from tilefwk.ir.tile import Kernel, Layout
from tilefwk.sim.geometry import Placement
from tilefwk.sim.steps import Kind, Step
from tilefwk.symbolic import Expr, to_python
from tilefwk.target import BLOCK_BYTES, FRACTAL_ROWS, REPEAT_BYTES, Pipe, Rates, Space
from tilefwk.target.isa.record import Role

# UB has 16 groups of banks, a block wide each. Every 64 KiB of addresses uses another bank of each group.
_GROUPS_BYTES = 16 * BLOCK_BYTES
_BANK_SET_BYTES = 1 << 16


def cycles(step: Step, rates: Rates) -> float:
    """For a transfer, only what its on-chip end needs. For a cross-core flag, how long it takes to arrive."""
    if not step.tiles:
        return {Kind.READ: rates.scalar_hit_cycles, Kind.CROSS_SET: rates.cross_flag_latency}.get(step.kind, 0)
    result = step.tiles[0].placement
    if step.pipe is Pipe.V:
        return _vector_cycles(step)
    if step.pipe is Pipe.M:
        return rates.matmul_cycles + cube_cycles(step)
    if step.pipe is Pipe.MTE1:
        rate = {Space.L0A: rates.l0a_rate, Space.L0B: rates.l0b_rate}.get(step.tiles[0].space or Space.BIAS)
        return rates.extract_cycles + result.nbytes / (rate or rates.bias_rate)
    if step.pipe is Pipe.FIX:
        row = result.cols * result.dtype.itemsize / rates.l0c_drain_rate
        return rates.l0c_drain_cycles + result.rows * max(row, rates.l0c_row_cycles)
    if step.window:
        return rates.transfer_cycles
    return rates.transfer_cycles + _filled_bytes(step) / rates.l1_fill_rate


def issue_cycles(step: Step, rates: Rates) -> float:
    """What the scalar unit takes to queue a step, once it has the operands."""
    return rates.issue_cycles


def launch_us(kernel: Kernel, blocks: int, rates: Rates) -> float:
    """The time before `blocks` blocks start."""
    return rates.launch_us + rates.dispatch_us * blocks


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


def cube_cycles(step: Step) -> int:
    """The cube multiplies one pair of fractals a cycle, or every two in float32."""
    a, b = step.tiles[1].placement, step.tiles[2].placement
    pairs = -(-a.rows // FRACTAL_ROWS) * -(-b.rows // FRACTAL_ROWS) * (a.cols // a.width)
    return pairs * (2 if a.dtype is float32 else 1)


def operations(step: Step) -> int:
    """The arithmetic that a step does: two for each product that the cube sums, one for each element of a vector."""
    if step.pipe is Pipe.M:
        return 2 * step.tiles[0].placement.rows * step.tiles[0].placement.cols * step.depth
    if step.pipe is Pipe.V and step.record and not step.record.moves_only:
        return max(matrix.rows * matrix.cols for matrix in _matrices(step))
    return 0


def _matrices(step: Step) -> list[Placement]:
    tiles = [tile for tile in step.tiles if tile.role is not Role.SCRATCH]
    return [tile.placement for tile in (tiles[:1] if step.indices else tiles)]


def _vector_cycles(step: Step) -> float:
    assert step.record
    cost, matrices = step.record.cost, _matrices(step)
    widest = max(matrices, key=lambda matrix: (not matrix.transposed, matrix.nbytes))
    if not cost.per_row and all(matrix.shape == widest.shape and matrix.footprint.runs == 1 for matrix in matrices):
        repeats = -(-widest.nbytes // REPEAT_BYTES)  # Rows with no gaps run as one.
    else:
        repeats = widest.rows * -(-widest.cols * widest.dtype.itemsize // REPEAT_BYTES)
    return cost.startup + (cost.per_repeat + bank_stall(step)) * repeats + cost.per_row * widest.rows


def bank_stall(step: Step) -> float:
    """The cycles that each repeat loses to operands that meet in the banks of UB."""
    assert step.record
    result, *others = _matrices(step)
    alike = result.cols, result.dtype.itemsize, Layout.ND, False
    sources = [m.start for m in others if (m.cols, m.dtype.itemsize, m.layout, m.transposed) == alike]
    # A repeat covers half of the groups, so two reads miss each other only if they are exactly half a turn apart.
    if any((a - b) % _GROUPS_BYTES != REPEAT_BYTES for a, b in combinations(sources, 2)):
        return min(step.record.cost.per_repeat, 2)
    # The hardware can delay a write by a whole repeat to dodge a read of its bank, but not by part of one.
    same_banks = (start for start in sources if start // _BANK_SET_BYTES == result.start // _BANK_SET_BYTES)
    return any((start - result.start) % REPEAT_BYTES for start in same_banks)
