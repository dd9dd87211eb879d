"""Offsets in the workspace for temporaries, as formulas in the sizes of a call."""

from __future__ import annotations

from bisect import bisect, insort
from dataclasses import replace

from tilefwk.ir.common import in_whole_lines
from tilefwk.ir.tile import Launch, Print, Read, Statement, Temporary, TileProgram
from tilefwk.passes.memory.lifetimes import Lifetime, lifetimes_in, overlap
from tilefwk.symbolic import Expr, bounds, evaluate, maximum, symbols_in

_TYPICAL_SIZE = 256  # Stands for a symbol when temporaries are ranked by size. Any value gives a correct layout.


def allocate_workspace(program: TileProgram) -> TileProgram:
    """Temporaries go into cells, and a cell is as large as its largest member turns out to be.

    Those of a fixed size and one lifetime, such as a launch's scratch, lie end to end as one member. Apart, each would
    set a floor under a cell of its own.
    """
    lifetimes = lifetimes_in(program.host, _buffers_of, lambda *_: True)
    leaders: dict[object, str] = {}
    sizes: dict[str, Expr] = {}  # Of each member, by its first temporary.
    places: list[tuple[Temporary, str, Expr]] = []
    for each in program.temporaries:
        leader = leaders.setdefault(lifetimes[each.name] if isinstance(each.size, int) else each.name, each.name)
        places.append((each, leader, start := in_whole_lines(sizes.get(leader, 0))))
        sizes[leader] = start + each.size

    offsets: dict[str, Expr] = {}
    end: Expr = 0
    for members in _cells(sizes, lifetimes):
        offsets.update(dict.fromkeys(members, end))
        end = end + in_whole_lines(maximum(*{sizes[name]: None for name in members}))
    temporaries = tuple(replace(each, offset=offsets[leader] + start) for each, leader, start in places)
    return replace(program, workspace_size=end, temporaries=temporaries)


def _cells(sizes: dict[str, Expr], lifetimes: dict[str, Lifetime]) -> list[list[str]]:
    """Largest first. Fixed sizes are grouped by themselves, so that they set a floor under few cells.

    Placed before the rest they share with the largest, but may be in its way, so both orders are tried.
    """
    typical = {name: _typical(size) for name, size in sizes.items()}
    ranked = sorted(sizes, key=lambda name: -typical[name])
    varying = [[name] for name in ranked if not isinstance(sizes[name], int)]
    fixed = _merged([[name] for name in ranked if isinstance(sizes[name], int)], lifetimes)
    layouts = _merged(fixed + varying, lifetimes), _merged(varying + fixed, lifetimes)
    return min(layouts, key=lambda cells: sum(max(typical[name] for name in cell) for cell in cells))


def _merged(groups: list[list[str]], lifetimes: dict[str, Lifetime]) -> list[list[str]]:
    """Each group joins the first before it that it is never live with."""
    cells: list[tuple[list[str], list[Lifetime]]] = []
    for group in groups:
        vacant = (cell for cell in cells if all(_is_vacant(cell[1], lifetimes[name]) for name in group))
        if (cell := next(vacant, None)) is None:
            cells.append(cell := ([], []))
        for name in group:
            cell[0].append(name)
            insort(cell[1], lifetimes[name])
    return [members for members, _ in cells]


def _is_vacant(taken: list[Lifetime], lifetime: Lifetime) -> bool:
    """`taken` are in order and apart, so only the two neighbours can overlap."""
    place = bisect(taken, lifetime)
    return not any(overlap(lifetime, other) for other in taken[max(place - 1, 0) : place + 1])


def _buffers_of(statement: Statement) -> tuple[str, ...]:
    if isinstance(statement, Launch):
        return statement.buffers
    return (statement.buffer,) if isinstance(statement, Read | Print) else ()


def _typical(size: Expr) -> int:
    values = {
        symbol.name: int(min(max(_TYPICAL_SIZE, bounds(symbol)[0]), bounds(symbol)[1])) for symbol in symbols_in(size)
    }
    try:
        return evaluate(size, values)
    except ZeroDivisionError:
        return 0
