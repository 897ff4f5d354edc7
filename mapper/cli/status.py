"""What `mapper status` prints."""

import json
from collections.abc import Mapping
from datetime import datetime
from typing import Any

from mapper.cli.display import describe
from mapper.progress import MARKS, Progress

_STATES = {
    "running": "is being written",
    "stopped": "is unfinished, and no run is working on it. The same command resumes",
    "incomplete": "is incomplete, since some files cannot be read",
    "finished": "is finished",
}
_FAILURES_SHOWN = 10


def show(report: Mapping[str, Any], *, as_json: bool) -> None:
    if as_json:
        print(json.dumps(report, indent=1))
        return
    state, stage = report["state"], report["stage"]
    print(f"{report['output']} {_STATES[state]}.")
    if state == "finished":
        return
    if report["has_whole_product"]:
        print("  Its rasters are those of an earlier run.")
    if stage and state != "incomplete":
        event = Progress(stage["stage"], stage["done"], stage["total"], stage["unit"])
        elapsed_s = report["updated"] - stage["started"] if state == "running" else 0
        print(f"  {event.stage}: {describe(event, elapsed_s)}")
        print(f"  As of {datetime.fromtimestamp(report['updated']):%Y-%m-%d %H:%M:%S}, workers: {report['workers']}")
    if state == "stopped" and report["error"]:
        print(f"  Stopped by: {report['error']}")
    if count := report["failure_count"]:
        print(f"  Failures: {count:,}", *report["failures"][:_FAILURES_SHOWN], sep="\n    ")
    if report["map"] and (rows := report["map"]["rows"]):
        # A character is twice as tall as it is wide.
        for upper, lower in zip(rows[::2], [*rows[1::2], rows[-1]], strict=False):
            print("  " + "".join(map(_joined, upper, lower, strict=False)).rstrip())
        legend = ", ".join(f"{mark} {name}" for mark, name in MARKS.items() if mark.strip())
        print(f"  {legend}; a character is {report['map']['square_m']:,.0f} m wide")


def _joined(upper: str, lower: str) -> str:
    _, waiting, begun, done, failed = MARKS
    marks = {upper, lower}
    return failed if failed in marks else begun if begun in marks or marks == {waiting, done} else max(marks)
