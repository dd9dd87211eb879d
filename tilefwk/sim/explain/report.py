"""An explanation as HTML, with no script and nothing to fetch. Every name of the author's is escaped."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator, Sequence
from html import escape

from tilefwk.errors import Location
from tilefwk.sim.explain import charts
from tilefwk.sim.explain.budget import Finding
from tilefwk.sim.explain.explanation import Explanation, LaunchGroup
from tilefwk.sim.explain.lines import LineTime
from tilefwk.sim.explain.words import amount, authors_path, counted, duration, place, short, source
from tilefwk.sim.timing.profile import Profile

_LISTED, _CHARTED = 12, 6  # How many groups are in sight at first, and how many have charts of their own.
_LINES, _CLOSE_UP = 30, 120  # How many source lines and instructions are shown.
_FEW_LAUNCHES = 16  # With more, the page opens on the list of groups, and instructions are too thin to chart.
_ROOM_FOR_GROUPS = 3_000_000  # Bytes. All the rest of a page takes less than one more million.

# Nested under one class, so that it leaves a notebook's own styles alone.
_STYLE = """
.tilefwk-report {
--rule: #8884; --faint: #8882; font: 15px/1.45 system-ui, sans-serif; max-width: 1000px; margin: 0 auto;
& h1 { font-size: 24px; margin: 0; overflow-wrap: anywhere } & h2 { font-size: 17px; margin: 22px 0 6px }
& h3 { font-size: 13px; margin: 10px 0 2px; opacity: .7 } & p, & ul { margin: 4px 0; overflow-wrap: anywhere }
& ul { padding-left: 20px } & code { overflow-wrap: anywhere; font-size: 13px; background: none }
& .bottleneck { font-size: 17px; font-weight: 600; margin: 10px 0 } & .note, & dt { opacity: .7 }
& dl { display: flex; flex-wrap: wrap; gap: 6px 36px; margin: 0 } & dd { font-size: 20px }
& dt, & dd { margin: 0; padding: 0; float: none; width: auto }
& .pair { display: grid; grid-template-columns: repeat(auto-fit, minmax(min(320px, 100%), 1fr)); gap: 0 32px }
& svg { width: 100%; display: block } & text { font-size: 12px; fill: currentColor }
& line { stroke: var(--rule) } & rect, & circle { fill: var(--hue, #7c8798) } & .track { fill: var(--faint) }
& polyline { fill: none; stroke: var(--hue); stroke-width: 2 } & .edged { stroke: Canvas; stroke-width: .6 }
& .row { display: grid; grid-template-columns: 3em minmax(0, 1fr) 6.5em 12%; gap: 0 10px; align-items: baseline;
  padding: 3px 0; border-top: 1px solid var(--rule); overflow-wrap: anywhere }
& .number { text-align: right; white-space: nowrap } & .bar { height: 10px; background: var(--hue, #7c8798) }
& summary { cursor: pointer } & summary.row:hover { background: var(--faint) }
& summary.row b::before { content: "\\25B8  " } & [open] > summary.row b::before { content: "\\25BE  " }
& summary.row .note { display: block; font-size: 13px }
& .inside { margin: 0 0 14px 12px; padding-left: 14px; border-left: 3px solid var(--faint) }
& .finding p { margin: 2px 0 4px calc(3em + 10px) }
& .MTE2 { --hue: #3b82d6 } & .MTE1 { --hue: #35b0c4 } & .M { --hue: #e5732a } & .FIX { --hue: #d4a72c }
& .V { --hue: #3aa368 } & .MTE3 { --hue: #9468d2 } & .HBM, & .L2 { --hue: #3b82d6 } & .cost { --hue: #d1495b }
}
"""


def report_page(profile: Profile) -> str:
    return (
        f'<!doctype html><html lang="en"><meta charset="utf-8"><title>{_title(profile)}</title>'
        '<meta name="viewport" content="width=device-width, initial-scale=1"><meta name="color-scheme" '
        f'content="light dark"><body style="margin: 24px 16px">\n{report_fragment(profile)}</html>\n'
    )


def report_fragment(profile: Profile) -> str:
    """For a page of someone else's. The second class keeps MathJax from reading the source as formulas."""
    found = Explanation(profile)
    figures = {
        "Modelled time": duration(profile.time_us),
        "Floor": duration(found.floor_us),
        "Launches": f"{profile.launches:,}",
        "GM traffic": amount(profile.gm_bytes),
        "HBM traffic": amount(profile.hbm_bytes),
    }
    parts = [
        f'<div class="tilefwk-report tex2jax_ignore"><style>{_STYLE}</style><h1>{_title(profile)}</h1>',
        '<p class="note">Every time on this page is modelled. Nothing was run on a device.</p>',
        f'<p class="bottleneck">{escape(profile.bottleneck)}</p>',
        f"<dl>{''.join(f'<div><dt>{name}</dt><dd>{value}</dd></div>' for name, value in figures.items())}</dl>",
        *_sections(found),
    ]
    return "\n".join([*parts, "</div>"])


def _title(profile: Profile) -> str:
    return escape(f"{profile.name} on {profile.target.name}")


def _sections(found: Explanation) -> Iterator[str]:
    profile, groups = found.profile, found.groups
    if len(groups) > 1 and (overall := found.overall):
        rows = (
            _row(f"<b>{each.title}</b>, most {_at(each)}", each.time_us, profile.time_us, "cost") for each in overall
        )
        yield _section("overall", "Over the whole call", rows)
    if found.host_reads:
        rows = (_finding(each, profile.time_us) for each in found.host_reads[:_LISTED])
        yield _section("host", "Between launches", rows)
    if not groups:
        return
    yield _section("launches", "Launches, the costliest first", _groups(groups, profile))
    if profile.launches <= _FEW_LAUNCHES:
        events = [event for launch in profile.timeline for event in launch.events if event.block == 0]
        chart = charts.timeline(events, 0, profile.time_us, profile.timeline)
        yield _section("timeline", "Timeline of the first block", [chart])
    else:
        yield _section("timeline", "Timeline", [charts.timeline_of_groups(groups, profile.time_us)])
    yield '<div class="pair">'
    yield _section("utilization", "Utilisation of the whole chip", [charts.utilization(profile)])
    yield _section("roofline", "Roofline", [charts.roofline(profile, groups)])
    yield "</div>"
    yield _section("lines", "Time by source line", _lines(found.lines(_LINES), profile.time_us))


def _section(id: str, heading: str, parts: Iterable[str]) -> str:
    return f'<section id="{id}"><h2>{heading}</h2>{"".join(parts)}</section>'


def _prose(text: str) -> str:
    return re.sub("`([^`]*)`", r"<code>\1</code>", escape(text))


def _row(html: str, time_us: float, total_us: float, hue: str, tag: str = "div") -> str:
    share = min(time_us / total_us, 1)
    return (
        f'<{tag} class="row"><span class="number">{share:.0%}</span><span>{html}</span><span class="number">'
        f'{duration(time_us)}</span><span class="bar {hue}" style="width:{share:.1%}"></span></{tag}>'
    )


def _at(finding: Finding) -> str:
    return f"at {escape(place(finding.location))} <code>{escape(source(finding.location))}</code>"


def _finding(finding: Finding, total_us: float, under: Location | None = None) -> str:
    """`under` is the line that its heading shows already."""
    is_shown = authors_path(finding.location) == authors_path(under)
    row = _row(f"<b>{finding.title}</b> {'' if is_shown else _at(finding)}", finding.time_us, total_us, "cost")
    return (
        f'<div class="finding">{row}<p>{_prose(finding.cause)}</p><p><b>Remedy:</b> {_prose(finding.remedy)}</p></div>'
    )


def _lines(lines: Iterable[LineTime], total_us: float) -> Iterator[str]:
    for line, depth, time_us, pipe in lines:
        text = f"{escape(short(line))} <code>{escape(line.text)}</code>"
        yield _row(f'<span style="display:block;margin-left:{depth}em">{text}</span>', time_us, total_us, pipe)


def _groups(groups: Sequence[LaunchGroup], profile: Profile) -> Iterator[str]:
    def rest(first: int) -> str:
        launches = sum(len(group.launches) for group in groups[first:])
        share = sum(group.time_us for group in groups[first:]) / profile.time_us
        return (
            f"{counted(len(groups) - first, 'more group')}, of {counted(launches, 'launch')}: {share:.0%} of the time"
        )

    room = _ROOM_FOR_GROUPS
    for rank, group in enumerate(groups):
        if rank == _LISTED:
            yield f"<details><summary>{rest(rank)}</summary>"
        html = _group(group, rank, profile)
        if (room := room - len(html.encode(errors="replace"))) < 0 and rank >= _LISTED:
            yield f'<p class="note">{rest(rank)}. <code>explain</code> has them all.</p>'
            break
        yield html
    yield "</details>" * (len(groups) > _LISTED)


def _group(group: LaunchGroup, rank: int, profile: Profile) -> str:
    launch, total, findings = group.usual.launch, group.time_us, group.findings
    line = place(launch.location) if launch.location else launch.kernel
    gist = "; ".join([group.size, *(f"{each.title} {each.time_us / total:.0%}" for each in findings[:3])])
    heading = f"<b>{rank + 1}. {escape(line)}</b> <code>{escape(source(launch.location))}</code>"
    busy = ", ".join(f"{unit} {share:.0%}" for unit, share in group.busy.items())
    parts = [
        f"<details{' open' * (rank == 0 and profile.launches <= _FEW_LAUNCHES)}>",
        _row(f'{heading}<span class="note">{gist}</span>', total, profile.time_us, group.usual.bound.name, "summary"),
        f'<div class="inside"><p><code>{escape(launch.kernel)}</code>: {group.against_floor}. Busy: {busy}.</p>',
        "<h3>Costs</h3>",
        *(_finding(each, total, launch.location) for each in findings),
        f"<h3>Plan</h3><ul>{''.join(f'<li>{escape(step)}</li>' for step in group.plan)}</ul><h3>Lines</h3>",
        *_lines(group.lines, total),
        *(_close_up(group, profile) if rank < _CHARTED else ()),
    ]
    return "".join([*parts, "</div></details>"])


def _close_up(group: LaunchGroup, profile: Profile) -> Iterator[str]:
    yield f"<h3>On-chip memory</h3>{charts.memory_map(group.usual.launch, profile.target)}"
    traced = next((launch for launch in (group.usual.launch, *group.launches) if launch.events), group.usual.launch)
    events = sorted((event for event in traced.events if event.block == 0), key=lambda event: event.start_us)
    middle = max(0, len(events) - _CLOSE_UP) // 2
    if shown := [each._replace(location=traced.own_line(each.location)) for each in events[middle:][:_CLOSE_UP]]:
        yield f"<h3>{counted(len(shown), 'instruction')} from the middle of its first block</h3>"
        yield charts.timeline(shown, shown[0].start_us, max(event.end_us for event in shown))
