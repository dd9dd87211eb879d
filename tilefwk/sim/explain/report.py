"""A profile as one HTML page, with no script and nothing to fetch. Every name of the author's is escaped."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from html import escape
from pathlib import PurePath
from typing import TYPE_CHECKING

from tilefwk.errors import Location
from tilefwk.sim.timing.records import Event, LaunchProfile
from tilefwk.target import FRACTAL_ROWS, KIB, REPEAT_BYTES, Pipe, Target

if TYPE_CHECKING:
    from tilefwk.sim.timing.profile import Profile

_WIDTH, _MARGIN, _ROW = 1000, 110, 20  # Of a full-width chart: its width, its labels' width and one row's height.
_KERNELS, _LINES, _CLOSE_UP = 6, 25, 120  # How many kernels, source lines and instructions are shown.
_PIPES = [pipe.name for pipe in (Pipe.MTE2, Pipe.MTE1, Pipe.M, Pipe.FIX, Pipe.V, Pipe.MTE3, Pipe.S)]

_STYLE = """
:root { color-scheme: light dark; --rule: #8884; --faint: #8882 }
body { font: 15px/1.45 system-ui, sans-serif; max-width: 1000px; margin: 24px auto; padding: 0 16px }
h1 { font-size: 24px; margin: 0; overflow-wrap: anywhere } h2 { font-size: 17px; margin: 22px 0 6px }
p { margin: 4px 0 } #bottleneck { font-size: 17px; font-weight: 600; margin: 10px 0 } .note, dt { opacity: .7 }
dl { display: flex; flex-wrap: wrap; gap: 6px 36px; margin: 0 } dd { margin: 0; font-size: 20px }
.pair { display: grid; grid-template-columns: repeat(auto-fit, minmax(320px, 1fr)); gap: 0 32px }
svg { width: 100%; display: block } text { font-size: 12px; fill: currentColor }
line { stroke: var(--rule) } rect, circle { fill: var(--hue, #7c8798) } .track { fill: var(--faint) }
polyline { fill: none; stroke: var(--hue); stroke-width: 2 } .edged { stroke: Canvas; stroke-width: .6 }
table { border-collapse: collapse; width: 100% } td, th { padding: 2px 8px; border-bottom: 1px solid var(--rule) }
th { text-align: left } .number { text-align: right; white-space: nowrap } code { overflow-wrap: anywhere }
.bar { height: 10px; background: var(--hue) } summary { cursor: pointer; font-weight: 600; margin: 10px 0 4px }
.MTE2 { --hue: #3b82d6 } .MTE1 { --hue: #35b0c4 } .M { --hue: #e5732a } .FIX { --hue: #d4a72c }
.V { --hue: #3aa368 } .MTE3 { --hue: #9468d2 }
"""


def report_html(profile: Profile) -> str:
    title = escape(f"{profile.name} on {profile.target.name}")
    figures = {
        "Modelled time": _time(profile.time_us),
        "Launches": str(profile.launches),
        "GM traffic": _size(profile.gm_bytes),
        "HBM traffic": _size(profile.hbm_bytes),
    }
    parts = [
        f'<!doctype html><html lang="en"><meta charset="utf-8"><title>{title}</title>',
        f'<meta name="viewport" content="width=device-width, initial-scale=1"><style>{_STYLE}</style><h1>{title}</h1>',
        '<p class="note">Every time on this page is modelled. Nothing was run on a device.</p>',
        f'<p id="bottleneck">{escape(profile.bottleneck)}</p>',
        f"<dl>{''.join(f'<div><dt>{name}</dt><dd>{value}</dd></div>' for name, value in figures.items())}</dl>",
    ]
    if profile.timeline:
        events = [event for launch in profile.timeline for event in launch.events if event.block == 0]
        parts += [
            _section(
                "timeline", "Timeline of the first block", _timeline(events, 0, profile.time_us, profile.timeline)
            ),
            '<div class="pair">',
            _section("utilization", "Utilisation of the whole chip", _utilization(profile)),
            _section("roofline", "Roofline", _roofline(profile)),
            "</div>",
            _section("kernels", "Kernels and their on-chip memory", _kernels(profile)),
            _section("lines", "Time by source line", _lines(profile)),
        ]
    return "\n".join([*parts, "</html>\n"])


def _section(id: str, heading: str, body: str) -> str:
    return f'<section id="{id}"><h2>{heading}</h2>{body}</section>'


def _time(us: float) -> str:
    return f"{us / 1000:.4g} ms" if us >= 10_000 else f"{us:.4g} µs"


def _size(count: float) -> str:
    power = min(int(math.log(max(count, 1), KIB)), 4)
    return f"{count / KIB**power:.4g} {('B', 'KiB', 'MiB', 'GiB', 'TiB')[power]}"


def _place(location: Location | None) -> str:
    return f"{PurePath(location.file).name}:{location.line}" if location else "no source line"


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


def _timeline(events: Sequence[Event], start: float, end: float, launches: Sequence[LaunchProfile] = ()) -> str:
    def x(time: float) -> float:
        return _MARGIN + (min(time, end) - start) / (end - start) * (_WIDTH - _MARGIN)

    lanes: dict[tuple[str, str], list[Event]] = defaultdict(list)
    for event in events:
        lanes[event.core, event.pipe].append(event)
    shapes = [_track(0, "launches", _WIDTH)] if launches else []
    for launch in launches:
        tip = f"{launch.kernel}: {_time(launch.time_us)} on {launch.blocks} blocks"
        shapes.append(_box(x(launch.start_us), x(launch.start_us + launch.time_us), 0, "edged", tip))
    row = 0
    for row, (core, pipe) in enumerate(
        sorted(lanes, key=lambda lane: (lane[0], _PIPES.index(lane[1]))), bool(launches)
    ):
        shapes.append(_track(row, f"{core} {pipe}", _WIDTH))
        slivers: dict[int, float] = defaultdict(float)  # Events too thin to draw shade the column they start in.
        for event in lanes[core, pipe]:
            left, right = x(event.start_us), x(event.end_us)
            if right - left >= 2:
                tip = f"{event.name}: {_time(event.end_us - event.start_us)}, {_place(event.location)}"
                shapes.append(_box(left, right, row, f"{pipe} edged", tip))
            else:
                column = int(left) // 4 * 4
                slivers[column] += min(right, column + 4) - left
                slivers[column + 4] += max(0, right - column - 4)
        shapes += [_box(at, at + 4, row, pipe, opacity=min(1, 0.15 + busy / 4)) for at, busy in slivers.items() if busy]
    bottom = (row + 1) * _ROW
    power = 10 ** math.floor(math.log10((end - start) / 4))
    step = next(step for step in (power, 2 * power, 5 * power, 10 * power) if (end - start) / step <= 9)
    for tick in range(math.ceil(start / step), math.ceil(end / step - 0.3)):
        at = x(tick * step)
        shapes += [_line(at, 0, at, bottom + 4), _text(at, bottom + 16, f"{tick * step:.8g} µs", "middle")]
    return _svg(_WIDTH, bottom + _ROW, shapes)


def _utilization(profile: Profile) -> str:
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


def _roofline(profile: Profile) -> str:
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
        for launch in profile.timeline:
            if count := launch.operations.get(pipe):
                speed = count / launch.time_us * 1e6
                x, y = at(count / max(launch.hbm_bytes, 1), speed)
                tip = escape(f"{launch.kernel}: {speed / 1e12:.3g} Top/s on {pipe}")
                shapes.append(
                    f'<circle class="{pipe} edged" cx="{x:.1f}" cy="{y:.1f}" r="5"><title>{tip}</title></circle>'
                )
    note = '<p class="note">A dot is a launch. Orange: the cube, float16 peak. Green: vectors, float32 peak.</p>'
    return _svg(484, 196, shapes) + note


def _kernels(profile: Profile) -> str:
    groups: dict[str, list[LaunchProfile]] = defaultdict(list)
    for launch in profile.timeline:
        groups[launch.kernel].append(launch)
    ranked = sorted(groups.values(), key=lambda launches: -sum(launch.time_us for launch in launches))
    parts: list[str] = []
    for launches in ranked[:_KERNELS]:
        launch, total = max(launches, key=lambda launch: launch.time_us), sum(launch.time_us for launch in launches)
        heading = f"{launch.kernel} ({_place(launch.location)}): {_time(total)} on {launch.blocks} blocks"
        heading += f", launched {len(launches)} times" if len(launches) > 1 else ""
        parts.append(f"<details{'' if parts else ' open'}><summary>{escape(heading)}</summary>")
        parts.append(_memory_map(launch, profile.target))
        events = sorted((event for event in launch.events if event.block == 0), key=lambda event: event.start_us)
        middle = max(0, len(events) - _CLOSE_UP) // 2
        if shown := events[middle : middle + _CLOSE_UP]:
            parts.append(f'<p class="note">{len(shown)} instructions from the middle of its first block:</p>')
            parts.append(_timeline(shown, shown[0].start_us, max(event.end_us for event in shown)))
        parts.append("</details>")
    if len(ranked) > _KERNELS:
        parts.append(f'<p class="note">The {_KERNELS} longest of {len(ranked)} kernels.</p>')
    return "".join(parts)


def _memory_map(launch: LaunchProfile, target: Target) -> str:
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
            tip = f"{slot.name}: {_size(slot.size)} at {address:#x}"
            shapes.append(_box(left, left + width, row, "MTE1 edged", tip, opacity=0.5))
            if width > 7 * len(slot.name) + 8 and left >= labelled:
                labels.append(_text(left + 4, row * _ROW + 14, slot.name))
                labelled = left + 7 * len(slot.name) + 8
        shapes += [*labels, _text(_WIDTH, row * _ROW + 14, f"{_size(used)} of {_size(memory.size)}", "end")]
    return _svg(_WIDTH, _ROW * max(len(memories), 1), shapes)


def _lines(profile: Profile) -> str:
    rows = ['<tr><th>Line</th><th>Source</th><th>Pipe</th><th class="number">Busy</th><th style="width:18%"></th></tr>']
    for (location, pipe), time in list(profile.lines.items())[:_LINES]:
        rows.append(
            f"<tr><td>{escape(_place(location))}</td><td><code>{escape(location.text if location else '')}</code></td>"
            f'<td>{pipe}</td><td class="number">{_time(time)}</td>'
            f'<td><div class="bar {pipe}" style="width:{min(time / profile.time_us, 1):.1%}"></div></td></tr>'
        )
    return f'<table>{"".join(rows)}</table><p class="note">Pipes run side by side, so these overlap.</p>'
