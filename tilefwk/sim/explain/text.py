"""An explanation as plain text."""

from __future__ import annotations

import textwrap
from collections.abc import Iterable, Iterator

from tilefwk.sim.explain.budget import Finding
from tilefwk.sim.explain.explanation import Explanation, LaunchGroup
from tilefwk.sim.explain.words import counted, duration, place, short, source
from tilefwk.sim.timing.profile import Profile

_WIDTH = 116
_LABEL = 9


def explain(profile: Profile) -> str:
    found = Explanation(profile)
    rows = [
        f"{profile.name} on {profile.target.name}: {duration(profile.time_us)} modelled, in "
        f"{counted(profile.launches, 'launch')}, against a floor of {duration(found.floor_us)}."
    ]
    if len(found.groups) > 1 and (overall := found.overall):
        rows += ["", "Over the whole call"]
        rows += (
            f"  {each.time_us / profile.time_us:4.0%}  {each.title}, most at {place(each.location)}" for each in overall
        )
    if found.host_reads:
        rows += ["", "Between launches"]
        rows += _labelled("costs", (row for each in found.host_reads for row in _finding(each, profile.time_us)))
    for group in found.groups:
        rows += ["", *_group(group, profile.time_us)]
    return "\n".join(row.rstrip() for row in rows)


def _group(group: LaunchGroup, call_us: float) -> Iterator[str]:
    launch, total = group.usual.launch, group.time_us
    yield f"{place(launch.location)}: {launch.kernel}, {group.size}, {total / call_us:.0%} of the call"
    yield from _labelled("time", [group.against_floor])
    yield from _labelled(
        "lines",
        (
            f"{each.time_us / total:4.0%}  {'  ' * each.depth}{short(each.line)}  {each.line.text}"
            for each in group.lines
        ),
    )
    yield from _labelled("plan", (row for step in group.plan for row in _wrapped(step, "", "  ")))
    yield from _labelled(
        "busy", _wrapped(", ".join(f"{unit} {share:.0%}" for unit, share in group.busy.items()), "", "")
    )
    yield from _labelled("costs", (row for each in group.findings for row in _finding(each, total)))


def _finding(finding: Finding, total_us: float) -> Iterator[str]:
    yield f"{finding.time_us / total_us:4.0%}  {finding.title} at {place(finding.location)}  {source(finding.location)}"
    yield from _wrapped(finding.cause, "      Cause:  ", " " * 14)
    yield from _wrapped(finding.remedy, "      Remedy: ", " " * 14)


def _wrapped(text: str, first: str, later: str) -> list[str]:
    return textwrap.wrap(
        text,
        _WIDTH - _LABEL,
        initial_indent=first,
        subsequent_indent=later,
        break_long_words=False,
        break_on_hyphens=False,
    )


def _labelled(label: str, rows: Iterable[str]) -> Iterator[str]:
    return (f"  {'' if at else label}".ljust(_LABEL) + row for at, row in enumerate(rows))
