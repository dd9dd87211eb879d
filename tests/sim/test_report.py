import json
import re
import shutil
import subprocess
from dataclasses import replace
from html import unescape
from itertools import pairwise

import pytest

from tests.sim.programs import exp_of_square
from tests.vendor.support import skip_unless
from tilefwk import sim
from tilefwk.errors import Location
from tilefwk.ir.remarks import Reason, Remark
from tilefwk.ir.tile import Slot

MARKUP = '</title></svg><img src=x onerror="document.title=1"><script>document.title=1</script>'

# Appended to a report, to tell what the browser made of it.
PROBE = """<script>
const all = (selector) => [...document.querySelectorAll(selector)];
const drawn = (element) => element.getBoundingClientRect().width > 0 && element.getBoundingClientRect().height > 0;
const found = {
  title: document.title,
  heading: all("h1")[0].textContent,
  foreign: all("img, script, link, iframe").length - 1,
  fetched: performance.getEntriesByType("resource").length,
  overflow: document.documentElement.scrollWidth - innerWidth,
  lanes: all("#timeline text").map((text) => text.textContent),
  charts: all("section").map((s) => s.id).filter((id) => all(`#${id} :is(rect, circle, .bar)`).some(drawn)),
};
document.body.append(Object.assign(document.createElement("output"), {textContent: JSON.stringify(found)}));
</script>"""


@pytest.fixture(scope="module")
def profile():
    return sim.profile(exp_of_square(), {})


def test_the_trace_has_a_lane_for_each_pipe(profile, tmp_path):
    profile.save_trace(tmp_path / "trace.json")
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    cores = {event["pid"]: event["args"]["name"] for event in events if event["name"] == "process_name"}
    lanes = {
        event["tid"]: (cores[event["pid"]], event["args"]["name"]) for event in events if event["name"] == "thread_name"
    }
    assert {pipe for core, pipe in lanes.values() if core == "block 1, cube"} == {"MTE2", "MTE1", "M", "FIX"}
    assert {pipe for core, pipe in lanes.values() if core == "block 0, vector 1"} == {"MTE2", "V", "MTE3"}
    for lane in lanes:
        slices = [event for event in events if event["ph"] == "X" and event["tid"] == lane]
        assert all(round(a["ts"] + a["dur"], 3) <= b["ts"] for a, b in pairwise(slices))
        assert slices[-1]["ts"] + slices[-1]["dur"] <= profile.time_us + 1e-3


def test_a_call_with_no_launch_has_a_report(tmp_path):
    sim.profile(replace(exp_of_square(), host=()), {}).save_html(tmp_path / "report.html")
    assert "Nothing is launched." in (tmp_path / "report.html").read_text()


def test_a_notebook_shows_the_same_report(profile, tmp_path):
    profile.save_html(tmp_path / "report.html")
    shown = profile._repr_html_()
    assert shown in (tmp_path / "report.html").read_text(encoding="utf-8") and "<html" not in shown
    assert re.search("<style>(.*)</style>", shown, re.S)[1].split()[:2] == [".tilefwk-report", "{"]


@pytest.mark.parametrize("lines", [7, 1500])
def test_thousands_of_launches_make_a_small_report_with_the_costliest_first(profile, tmp_path, lines):
    (launch,), start, timeline = profile.timeline, 0, []
    for number in range(3000):
        line = number % lines + 1
        time = launch.time_us * (50 if line == 5 else 1)
        timeline.append(replace(launch, location=Location("model.py", line), start_us=start, time_us=time))
        start += time
    replace(profile, timeline=tuple(timeline), time_us=start).save_html(page := tmp_path / "report.html")
    headings = re.findall(r"<b>\d+\. model.py:(\d+)</b>", page.read_text(encoding="utf-8"))
    assert page.stat().st_size < 5_000_000 and headings[0] == "5"
    assert len(headings) == len(set(headings)) >= min(lines, 300)


def test_the_report_in_a_browser(profile, tmp_path):
    browser = shutil.which("chromium") or shutil.which("chromium-browser")
    skip_unless(browser, "chromium is not on PATH")
    source = tmp_path / "<b>kernel.py"
    source.write_text(f"# {MARKUP}\n")
    location, (launch,) = Location(str(source), 1), profile.timeline
    launch = replace(
        launch,
        kernel=MARKUP,
        location=location,
        buffers={own: each._replace(name=MARKUP) for own, each in launch.buffers.items()},
        remarks=(Remark(Reason.STAGE, location, (MARKUP, MARKUP)),),
        slots=(Slot(MARKUP, launch.slots[0].space, 1 << 19, (0,)),),
        activities=tuple(each._replace(location=location) for each in launch.activities),
        events=tuple(event._replace(location=location) for event in launch.events),
    )
    page = tmp_path / "report.html"
    replace(profile, name=MARKUP, timeline=(launch,)).save_html(page)
    page.write_text(page.read_text(encoding="utf-8") + PROBE, encoding="utf-8")

    # Chromium's sandbox does not start as root, which is how containers run tests.
    options = [
        "--headless",
        "--no-sandbox",
        "--disable-background-networking",
        f"--user-data-dir={tmp_path / 'browser'}",
    ]
    dom = subprocess.run([browser, *options, "--dump-dom", page.as_uri()], capture_output=True, check=True, timeout=180)
    found = json.loads(unescape(re.search(r"<output>(.*)</output>", dom.stdout.decode())[1]))
    assert found["title"] == found["heading"] == f"{MARKUP} on 910B2"
    assert (found["foreign"], found["fetched"]) == (0, 0)
    assert found["overflow"] <= 0
    assert {"cube M", "cube FIX", "vector 0 V", "vector 1 MTE3"} <= set(found["lanes"])
    assert found["charts"] == ["launches", "timeline", "utilization", "roofline", "lines"]
