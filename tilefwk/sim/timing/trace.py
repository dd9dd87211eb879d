"""A profile in the Trace Event format, which Perfetto opens: a process for each core and a lane for each pipe."""

from __future__ import annotations

import json
from collections.abc import Sequence
from os.path import basename
from typing import Any

from tilefwk.errors import Location
from tilefwk.sim.timing.records import LaunchProfile
from tilefwk.target import Pipe

_LANES = {pipe.name: number for number, pipe in enumerate(Pipe, 1)}


def trace_json(title: str, timeline: Sequence[LaunchProfile]) -> str:
    events: list[dict[str, Any]] = []
    processes: dict[str, int] = {}
    lanes: set[tuple[int, int]] = set()

    def add(process: str, lane: str, name: str, location: Location | None, start: float, end: float) -> None:
        if process not in processes:
            processes[process] = len(processes) + 1
            events.append({"ph": "M", "name": "process_name", "pid": processes[process], "args": {"name": process}})
        pid = processes[process]
        tid = pid * 10 + _LANES.get(lane, 0)
        if (pid, tid) not in lanes:
            lanes.add((pid, tid))
            events.append({"ph": "M", "name": "thread_name", "pid": pid, "tid": tid, "args": {"name": lane}})
        # Perfetto counts whole nanoseconds, and drops a slice that overlaps its neighbour by one.
        start, end = round(start, 3), round(end, 3)
        source = {"line": str(location), "source": location.text} if location else {}
        if location and (callers := location.path[:-1]):
            source["called from"] = " > ".join(f"{basename(each.file)}:{each.line}" for each in callers)
        events.append(
            {"ph": "X", "name": name, "pid": pid, "tid": tid, "ts": start, "dur": round(end - start, 3), "args": source}
        )

    for launch in timeline:
        add("host", "launches", launch.kernel, launch.location, launch.start_us, launch.start_us + launch.time_us)
        for event in launch.events:
            core = f"block {event.block}, {event.core}"
            add(core, event.pipe, event.name, launch.own_line(event.location), event.start_us, event.end_us)
    return json.dumps({"traceEvents": events, "displayTimeUnit": "ns", "otherData": {"title": title}})
