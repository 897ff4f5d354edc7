"""What `mapper inspect` prints."""

import json
from collections import Counter
from collections.abc import Mapping
from datetime import timedelta
from typing import Any

from mapper.cli.results import describe_survey
from mapper.errors import listing

_MOST_LINES = 20
_PLAN = """\
Plan: {tasks:,} tasks for up to {cells:,} cells; each point is decoded {decodes_per_point:g}×
Estimate, without a network: {time} with workers: {workers}, {worker_memory_mb:,} MB each; \
{scratch_mb:,} MB of scratch and {output_mb:,} MB of output"""


def show(report: Mapping[str, Any], *, as_json: bool) -> None:
    if as_json:
        print(json.dumps(report, indent=1, allow_nan=False))
        return
    files = report["files"]
    print(f"Files: {len(files):,}, with {report['points']:,} points")
    if len(files) <= _MOST_LINES:
        for file in files:
            density = file["density_per_m2"] and f"{file['density_per_m2']:.3g}/m²"
            facts = f"{file['points']:,} points", density, file["date"], *file["notes"], file["fault"] and "FAULT"
            print(f"  {file['path']}: {', '.join(filter(None, facts))}")
    for title, describe in (("Format", lambda file: file["format"]), ("Read as", _georeference)):
        for text, count in Counter(filter(None, map(describe, files))).most_common(_MOST_LINES):
            print(f"{title}: {text}; files: {count:,}")
    if report["extent"]:
        print(f"Map: {report['crs_name']}, within {' '.join(f'{edge:.0f}' for edge in report['extent'])}")
        print(f"Surveys, newest first: {listing(map(describe_survey, report['surveys']), _MOST_LINES)}")
        print(f"Bounds overlap on {report['overlap_share']:.0%} of the area")
        print(f"Sampled points: {', '.join(f'{share:.1%} {kind}' for kind, share in report['sampled'].items())}")
    if plan := report["plan"]:
        print(_PLAN.format(**plan, time=timedelta(seconds=round(plan["wall_s"]))))
    if report["extent"]:
        print(f"Picture: {report['picture'] or 'add -o FILE.png to draw coverage, density and overlaps'}")
    for title, key in (("Note", "notes"), ("Fault", "faults")):
        for text in report[key][:_MOST_LINES]:
            print(f"{title}: {text}")
    if (hidden := len(report["faults"]) - _MOST_LINES) > 0:
        print(f"--json lists {hidden:,} more faults")


def _georeference(file: Mapping[str, Any]) -> str | None:
    assumed = " (assumed)" if file["z_unit_assumed"] else ""
    return file["crs"] and f"{file['crs']}, x and y in {file['xy_unit']}, z in {file['z_unit']}{assumed}"
