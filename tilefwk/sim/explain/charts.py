"""The report's charts, as inline SVG. None grows with the number of launches or of instructions."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from html import escape

from tilefwk.sim.explain.explanation import LaunchGroup
from tilefwk.sim.explain.words import amount, duration, place
from tilefwk.sim.timing.profile import Profile
from tilefwk.sim.timing.records import Event, LaunchProfile
from tilefwk.target import FRACTAL_ROWS, REPEAT_BYTES, Pipe, Target

_WIDTH, _MARGIN, _ROW = 1000, 110, 20  # Of a full-width chart: its width, its labels' width and one row's height.
_LANES, _DOTS = 8, 60  # How many groups of launches have a lane of their own, and a dot.
_PIPES = [pipe.name for pipe in (Pipe.MTE2, Pipe.MTE1, Pipe.M, Pipe.FIX, Pipe.V, Pipe.MTE3, Pipe.S)]


def _svg(width: float, height: float, shapes: Iterable[str]) -> str:
    return f'<svg viewBox="0 0 {width} {height}" role="img">{"".join(shapes)}</svg>'


def _text(x: float, y: float, text: str, anchor: str = "start") -> str:
    return f'<text x="{x:.1f}" y="{y:.1f}" text-anchor="{anchor}">{escape(text)}</text>'


def _line(x1: float, y1: float, x2: float, y2: float) -> str:
    return f'<line x1="{x1:.1f}" y1="{y1:.1f}" x2="{x2:.1f}" y2="{y2:.1f}"/>'


def _box(left: float, right: float, row: int, style: str, tip: str = "", opacity: float = 1) -> str:
    shape = f'x="{left:.2f}" y="{row * _ROW + 2}" width="{right - left:.2f}" height="{_ROW - 4}"'
    return f'<rect class="{style}" {shape} opacity="{opacity:.2f}"><title>{escape(tip)}</title></rect>'


def _track(row: int, label: str, right: float, left: float = _MARGIN) -> str:
    return _text(left - 8, row * _ROW + 14, label, "end") + _box(left, right, row, "track")


class _TimeAxis:
    """Lanes of spans, between two times."""

    def __init__(self, start: float, end: float) -> None:
        self.start, self.end, self.shapes, self.rows = start, end, list[str](), 0

    def x(self, time: float) -> float:
        return _MARGIN + (min(time, self.end) - self.start) / (self.end - self.start) * (_WIDTH - _MARGIN)

    def lane(self, label: str, hue: str, spans: Iterable[tuple[float, float, str]]) -> None:
        """Each span has its start, its end and a tip. Those too thin to draw shade the column that they start in."""
        row, self.rows = self.rows, self.rows + 1
        self.shapes.append(_track(row, label, _WIDTH))
        slivers: dict[int, float] = defaultdict(float)
        for start, end, tip in spans:
            left, right = self.x(start), self.x(end)
            if right - left >= 2:
                self.shapes.append(_box(left, right, row, f"{hue} edged", tip))
            else:
                column = int(left) // 4 * 4
                slivers[column] += min(right, column + 4) - left
                slivers[column + 4] += max(0, right - column - 4)
        shaded = ((at, min(1, 0.15 + busy / 4)) for at, busy in slivers.items() if busy)
        self.shapes += (_box(at, at + 4, row, hue, opacity=opacity) for at, opacity in shaded)

    def svg(self) -> str:
        bottom, length = self.rows * _ROW, self.end - self.start
        power = 10 ** math.floor(math.log10(length / 4))
        step = next(step for step in (power, 2 * power, 5 * power, 10 * power) if length / step <= 9)
        for tick in range(math.ceil(self.start / step), math.ceil(self.end / step - 0.3)):
            at = self.x(tick * step)
            self.shapes += [_line(at, 0, at, bottom + 4), _text(at, bottom + 16, f"{tick * step:.8g} us", "middle")]
        return _svg(_WIDTH, bottom + _ROW, self.shapes)


def _spans(launches: Iterable[LaunchProfile]) -> Iterator[tuple[float, float, str]]:
    for each in launches:
        tip = f"{each.kernel}: {duration(each.time_us)} on {each.blocks} blocks, {place(each.location)}"
        yield each.start_us, each.start_us + each.time_us, tip


def timeline(events: Sequence[Event], start: float, end: float, launches: Sequence[LaunchProfile] = ()) -> str:
    """A lane for each pipe."""
    axis, lanes = _TimeAxis(start, end), defaultdict[tuple[str, str], list[Event]](list)
    for event in events:
        lanes[event.core, event.pipe].append(event)
    if launches:
        axis.lane("launches", "", _spans(launches))
    for core, pipe in sorted(lanes, key=lambda lane: (lane[0], _PIPES.index(lane[1]))):
        spans = (
            (
                each.start_us,
                each.end_us,
                f"{each.name}: {duration(each.end_us - each.start_us)}, {place(each.location)}",
            )
            for each in lanes[core, pipe]
        )
        axis.lane(f"{core} {pipe}", pipe, spans)
    return axis.svg()


def timeline_of_groups(groups: Sequence[LaunchGroup], end: float) -> str:
    """A lane for each of the costliest, in the colour of its busiest unit."""
    axis = _TimeAxis(0, end)
    for number, group in enumerate(groups[:_LANES], 1):
        axis.lane(f"group {number}", group.usual.bound.name, _spans(group.launches))
    if others := groups[_LANES:]:
        axis.lane("the others", "", _spans(launch for group in others for launch in group.launches))
    return axis.svg()


def utilization(profile: Profile) -> str:
    shares = {name: share for name in (*_PIPES, "L2", "HBM") if (share := profile.share(name))}
    shapes = []
    for row, (name, share) in enumerate(shares.items()):
        shapes += [_track(row, name, 440, left=50), _box(50, 50 + 390 * share, row, name)]
        shapes.append(_text(480, row * _ROW + 14, f"{share:.0%}", "end"))
    return _svg(484, _ROW * max(len(shares), 1), shapes)


def _peaks(target: Target) -> dict[str, float]:
    """Operations a second: float16 on the cube, float32 on the vector cores."""
    hertz = target.clock_mhz * 1e6
    return {"M": target.cube_cores * 2 * FRACTAL_ROWS**3 * hertz, "V": target.vector_cores * REPEAT_BYTES / 4 * hertz}


def roofline(profile: Profile, groups: Sequence[LaunchGroup]) -> str:
    def at(intensity: float, speed: float) -> tuple[float, float]:
        across, up = (math.log10(intensity) + 2) / 6, (math.log10(speed) - 9) / 6
        return 50 + 415 * min(max(across, 0), 1), 160 - 150 * min(max(up, 0), 1)

    shapes = [_text(257, 192, "operations per byte of HBM traffic", "middle")]
    for power in range(-2, 5):
        x, y = at(10**power, 10 ** (power + 11))
        shapes += [_line(x, 10, x, 160), _text(x, 175, f"{10**power:g}", "middle"), _line(50, y, 465, y)]
        if power % 3 == 1:
            shapes.append(_text(45, y + 4, f"1 {'GTP'[(power + 2) // 3]}op/s", "end"))
    bandwidth = profile.target.rates.hbm_read_gbps * 1e9
    for pipe, peak in _peaks(profile.target).items():
        corners = at(0.01, 0.01 * bandwidth), at(peak / bandwidth, peak), at(1e4, peak)
        shapes.append(f'<polyline class="{pipe}" points="{" ".join(f"{x:.1f},{y:.1f}" for x, y in corners)}"/>')
        for launch in (group.usual.launch for group in groups[:_DOTS]):
            if count := launch.operations.get(pipe):
                speed = count / launch.time_us * 1e6
                x, y = at(count / max(launch.hbm_bytes, 1), speed)
                tip = escape(f"{launch.kernel}: {speed / 1e12:.3g} Top/s on {pipe}")
                shapes.append(
                    f'<circle class="{pipe} edged" cx="{x:.1f}" cy="{y:.1f}" r="5"><title>{tip}</title></circle>'
                )
    note = '<p class="note">A dot is a group. Orange: the cube, float16 peak. Green: vectors, float32 peak.</p>'
    return _svg(484, 196, shapes) + note


def memory_map(launch: LaunchProfile, target: Target) -> str:
    shapes, right = [], _WIDTH - 150
    memories = [memory for memory in target.memories if any(slot.space is memory.space for slot in launch.slots)]
    for row, memory in enumerate(memories):
        spans = [(address, slot) for slot in launch.slots if slot.space is memory.space for address in slot.addresses]
        scale, used, top, labelled = (right - _MARGIN) / memory.size, 0, 0, 0.0
        shapes.append(_track(row, str(memory.space), right))
        labels = []
        for address, slot in sorted(spans, key=lambda span: (span[0], -span[1].size)):
            end = address + slot.size
            used, top = used + max(0, end - max(address, top)), max(top, end)
            left, width = _MARGIN + address * scale, slot.size * scale
            tip = f"{slot.name}: {amount(slot.size)} at {address:#x}"
            shapes.append(_box(left, left + width, row, "MTE1 edged", tip, opacity=0.5))
            if width > 7 * len(slot.name) + 8 and left >= labelled:
                labels.append(_text(left + 4, row * _ROW + 14, slot.name))
                labelled = left + 7 * len(slot.name) + 8
        shapes += [*labels, _text(_WIDTH, row * _ROW + 14, f"{amount(used)} of {amount(memory.size)}", "end")]
    return _svg(_WIDTH, _ROW * max(len(memories), 1), shapes)
