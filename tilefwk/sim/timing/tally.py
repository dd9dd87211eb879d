"""Add up a launch's runs by instruction: how long each held its pipe, and how long it would at the pipe's peak."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping

from tilefwk.ir.tile import Layout
from tilefwk.sim.steps import KernelShape, Step
from tilefwk.sim.timing.costs import burst_cycles, operations
from tilefwk.sim.timing.memory import Route
from tilefwk.sim.timing.records import Activity, Extent, Moved
from tilefwk.sim.timing.runs import StraightRun
from tilefwk.sim.timing.vector import matrices
from tilefwk.target import FRACTAL_ROWS, REPEAT_BYTES, Core, Pipe, Rates, Space
from tilefwk.target.isa.record import Role


def tally(
    shape: KernelShape, runs: Mapping[StraightRun, float], routes: Mapping[Step, Route], scale: float
) -> tuple[tuple[Activity, ...], dict[Core, float]]:
    """Also gives the time of the scalar units of each kind. `routes` have seen one part in `scale` of the work."""
    counts: dict[Step, float] = defaultdict(float)
    costs: dict[Step, float] = {}
    scalar: dict[Core, float] = defaultdict(float)
    for run, count in runs.items():
        issuing = run.rest
        for _, _, issue, cost, _, step in run.entries:
            issuing += issue
            if step.tiles or step.window:
                counts[step] += count
                costs[step] = cost
        scalar[run.core] += count * issuing / shape.target.clock_mhz

    statements: dict[int, dict[Step, float]] = defaultdict(dict)
    for step, count in counts.items():
        statements[id(step.statement)][step] = count
    return tuple(_activity(shape, steps, costs, routes, scale) for steps in statements.values()), dict(scalar)


def _activity(
    shape: KernelShape,
    counts: Mapping[Step, float],
    costs: Mapping[Step, float],
    routes: Mapping[Step, Route],
    scale: float,
) -> Activity:
    rates, mhz = shape.target.rates, shape.target.clock_mhz
    usual = max(counts, key=lambda step: counts[step] * _extent(step).nbytes)
    if usual.window:
        taken = [routes[step] for step in counts if step in routes]
        busy = sum(route.busy for route in taken) * scale
        traffic, least = _traffic(counts, costs, taken, scale, rates, mhz)
    else:
        busy = sum(count * costs[step] for step, count in counts.items())
        traffic, least = None, sum(count * _least_cycles(step, rates) for step, count in counts.items())
    return Activity(
        usual.name,
        usual.pipe,
        usual.processor.core,
        usual.location,
        times=sum(counts.values()),
        busy_us=busy / mhz,
        least_us=min(least, busy) / mhz,
        operations=sum(count * operations(step) for step, count in counts.items() if step.tiles),
        usual=_extent(usual),
        copies=min((len(shape.slots[tile.name].addresses) for tile in usual.tiles), default=0),
        traffic=traffic,
    )


def _extent(step: Step) -> Extent:
    """What it moves in GM, the result of a product in the dtype of its operands, or else its largest tile."""
    if step.window:
        found, runs = step.window.placement, step.window.footprint
        size = found.dtype.itemsize
        if found.layout is Layout.ND:
            return Extent(found.dtype, found.rows, found.cols, found.pitch // size)
        return Extent(found.dtype, runs.runs, runs.length // size, runs.pitch // size)
    found = step.tiles[1].placement if step.pipe is Pipe.M else max(matrices(step), key=lambda each: each.nbytes)
    return Extent(found.dtype, found.rows, step.tiles[0].placement.cols if step.pipe is Pipe.M else found.cols)


def _least_cycles(step: Step, rates: Rates) -> float:
    """With no start-up, no padding and no conflict."""
    assert step.record
    if step.pipe is Pipe.V:
        return max(1, step.record.cost.per_repeat) * _extent(step).nbytes / REPEAT_BYTES
    if step.pipe is Pipe.M:  # A cycle takes a fractal of each operand, and float32 ones are half as deep and slow.
        slowness = {1: 0.5, 2: 1, 4: 2 * rates.float32_cube_cycles}[step.tiles[1].placement.dtype.itemsize]
        return operations(step) / (2 * FRACTAL_ROWS**3) * slowness / step.record.packing
    by_space = {Space.L0A: rates.l0a_rate, Space.L0B: rates.l0b_rate, Space.L0C: rates.l0c_drain_rate}
    return max(
        (tile.placement.nbytes / by_space[tile.space] for tile in step.tiles if tile.space in by_space), default=0
    )


def _traffic(
    counts: Mapping[Step, float], costs: Mapping[Step, float], routes: list[Route], scale: float, rates: Rates, mhz: int
) -> tuple[Moved, float]:
    """Also gives the cycles that the bytes alone would take, with the same share of them missing in L2."""
    first = next(iter(counts))
    assert first.window
    nbytes = sum(count * step.window.placement.nbytes for step, count in counts.items() if step.window)
    moved = max(nbytes, sum(route.moved_bytes for route in routes) * scale)
    fetched = min(moved, sum(route.fetched_bytes for route in routes) * scale)
    hit_cycles = routes[0].byte_cycles if routes else 0
    flowing = fetched / rates.miss_rate + (moved - fetched) * hit_cycles
    bursts = sum(count * burst_cycles(step, rates) for step, count in counts.items())
    held = max(bursts + flowing, sum(count * costs[step] for step, count in counts.items()))
    least = flowing * nbytes / max(moved, 1)
    if first.pipe is Pipe.FIX:
        least = sum(count * _least_cycles(step, rates) for step, count in counts.items())
    return Moved(first.window.name, first.window.role is not Role.READ, nbytes, moved, fetched, held / mhz), least
