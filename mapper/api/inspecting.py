"""`mapper inspect`."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from typing import Any

import numpy as np

from mapper import crs as systems
from mapper.api.lidar_options import LidarOptions
from mapper.api.mapping import choose_layout, plan_job
from mapper.api.options import Sources, as_list, check_run, claim_picture
from mapper.engine.estimate import estimate
from mapper.engine.plan import make_plan
from mapper.errors import InputError
from mapper.grid import MM_PER_M, Box
from mapper.lidar.catalog import Source, doubt_messages, read_catalog, unit_warnings
from mapper.lidar.dates import date_of
from mapper.lidar.delivery import UNIT_NAMES
from mapper.lidar.faults import UnreadableError
from mapper.lidar.overview import Overview
from mapper.lidar.reader import WORRYING_WITHHELD_SHARE, Seen, read_points, withheld_advice
from mapper.lidar.surveys import surveys_of
from mapper.lidar.tiles import Tile, spaced
from mapper.products.description import SurveyFacts
from mapper.progress import Listener
from mapper.settings import Heights, Settings
from mapper.storage import Location, PathLike

_SAMPLED_TILES = 64
_SHARES = ("withheld", "noise", "wire", "ground")


def inspect(
    lidar: Sources,
    *,
    output: PathLike | None = None,
    cell: float | None = None,
    settings: Mapping[str, object] | None = None,
    bounds: Sequence[float] | None = None,
    crs: str | None = None,
    source_crs: str | None = None,
    heights: str = "raw",
    delivery: Mapping[str, object] | None = None,
    workers: int | None = None,
    overwrite: bool = False,
    progress: Listener | None = None,
) -> dict[str, Any]:
    """Describe an archive from its headers and a sample of its points, and draw it as the PNG file `output`.

    Faults are reported and not raised. docs/outputs.md lists the keys of the result, which is plain JSON.
    """
    check_run(workers)
    chosen, delivered = Settings.parse(settings), LidarOptions.of(source_crs, heights, delivery)
    layout, picture = choose_layout(cell, (0, 0), None, chosen), claim_picture(output, overwrite=overwrite)
    sources = read_catalog(delivered.names(as_list(lidar)), source_crs, progress)
    files = {source.location: _facts(source) for source in sources}
    report: dict[str, Any] = dict.fromkeys(("crs", "crs_name", "extent", "overlap_share", "sampled", "plan", "picture"))
    report |= {"points": sum(source.header.points for source in sources), "surveys": []}
    notes, faults = unit_warnings(sources), doubt_messages(sources)
    tiles: list[Tile] = []
    if any(source.georeference for source in sources):
        try:
            job, archive = plan_job(sources, "", crs, layout, bounds, chosen, delivered.heights)
            tiles = archive.tiles()
        except InputError as error:
            faults.append(str(error))
        else:
            for location, fault in archive.unplaced.items():
                files[location]["fault"] = fault
            report |= {"crs": job.crs, "crs_name": systems.label(job.crs)}
            if (plan := make_plan(tiles, job)).files:
                report["plan"] = asdict(estimate(plan, job, workers))
    if tiles:
        _add_tiles(files, tiles)
        report["sampled"] = _sample(files, tiles, chosen)
        if report["sampled"]["withheld"] > WORRYING_WITHHELD_SHARE:
            notes.append(withheld_advice(report["sampled"]["withheld"]))
        overview, surveys = Overview.of(tiles), surveys_of(tiles)
        counts = Counter(tile.survey.rank for tile in tiles)
        report["surveys"] = [
            SurveyFacts.of(survey).model_dump(mode="json") | {"tiles": counts[survey.rank]} for survey in surveys
        ]
        report |= {"extent": _in_metres(Box.around(t.box_mm for t in tiles)), "overlap_share": overview.overlap_share}
        if picture:
            from mapper.products.figures import draw_overview  # Matplotlib is slow to load

            draw_overview(picture, overview, [survey.name for survey in surveys], report["crs_name"])
            report["picture"] = str(picture)
    faults += [facts["fault"] for facts in files.values() if facts["fault"] and not facts["in_doubt"]]
    if not (report["plan"] or faults):
        faults.append("There are no points to map.")
    return {"ready": not faults, "faults": faults, "notes": notes, **report, "files": list(files.values())}


def _facts(source: Source) -> dict[str, Any]:
    header, own = source.header, source.georeference
    across = own and ("degree" if systems.is_geographic(own.crs) else UNIT_NAMES.get(own.xy_m, f"{own.xy_m} m"))
    doubt = source.doubt and f"{source.location} {source.doubt.reason}. {source.doubt.remedy}."
    notes = ["no points"] if not (header.points or header.fault) else []
    return {
        "path": str(source.location),
        "format": header.format or None,
        "points": header.points,
        "crs": own and systems.label(own.crs),
        "xy_unit": across,
        "z_unit": own and UNIT_NAMES.get(own.z_m, f"{own.z_m} m"),
        "z_unit_assumed": own and own.z_assumed,
        "date": str(date_of(header.day)) if header.day else None,
        "surveys": [],
        "bounds": None,
        "density_per_m2": None,
        "sampled": None,
        "notes": notes + ["false bounds in its header"] * bool(header.points and not (header.bounds or header.fault)),
        "fault": header.fault or doubt,
        "in_doubt": bool(doubt),
    }


def _in_metres(box_mm: Box) -> list[float]:
    return [edge / MM_PER_M for edge in box_mm]


def _add_tiles(files: dict[Location, dict[str, Any]], tiles: Sequence[Tile]) -> None:
    boxes_mm: dict[Location, Box] = {}
    for tile in tiles:
        facts = files[tile.location]
        facts["surveys"] = sorted({*facts["surveys"], tile.survey.name})
        facts["fault"] = facts["fault"] or tile.fault or None
        if bounds := tile.source.header.bounds and tile.box_mm:
            box_mm = boxes_mm[tile.location] = Box.around([boxes_mm.get(tile.location, bounds), bounds])
            facts["bounds"] = _in_metres(box_mm)
            facts["density_per_m2"] = round(facts["points"] / max(box_mm.area / MM_PER_M**2, 1), 3)


def _sample(files: dict[Location, dict[str, Any]], tiles: Sequence[Tile], settings: Settings) -> dict[str, float]:
    """The shares of some kinds of point, in some of the tiles and in all."""
    sound = [tile for tile in tiles if not tile.fault]
    shares, weights = [np.zeros(len(_SHARES))], [1e-9]
    for tile in spaced(sound, _SAMPLED_TILES):
        seen, facts = Seen(), files[tile.location]
        try:
            for _ in read_points(tile, settings, Heights.RAW, seen, sample=True):
                pass
        except UnreadableError as error:
            facts["fault"] = str(error)
        else:
            shares.append(np.array([seen.counts[kind] for kind in _SHARES]) / max(seen.counts["decoded"], 1))
            weights.append(tile.points)
            facts["sampled"] = dict(zip(_SHARES, shares[-1].round(4).tolist(), strict=True))
    return dict(zip(_SHARES, np.average(shares, axis=0, weights=weights).round(4).tolist(), strict=True))
