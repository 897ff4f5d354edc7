"""Tell surveys apart by when their files were flown."""

import math
from collections.abc import Mapping

import laspy
import numpy as np

from mapper.lidar.catalog import LidarFile
from mapper.lidar.reader import naming_faults

# Flights further apart than this are different surveys.
_LONGEST_PAUSE_YEARS = 120 / 365.25
_SAMPLED_POINTS = 100
_WEEK_S, _YEAR_S, _GPS_EPOCH = 604_800, 31_557_600, 1980 + 5 / 365.25
# LAS subtracts this from standard GPS time. Some writers do not, which would put a flight of 2002 or later past 2033.
_ADJUSTMENT_S, _LATEST_ADJUSTED_S = 1e9, 7e8
_PLAUSIBLE_YEARS = 1995, 2100


def flight_year(file: LidarFile) -> float:
    """From the GPS time of the first points, or NaN if that only counts the seconds of a week.

    The value decides, since the header's flag for it is often wrong.
    """
    layers = laspy.DecompressionSelection.XY_RETURNS_CHANNEL | laspy.DecompressionSelection.GPS_TIME
    with naming_faults(file.location), file.location.open() as stream:
        reader = laspy.LasReader(
            stream, laz_backend=laspy.LazBackend.Lazrs, read_evlrs=False, decompression_selection=layers
        )
        if "gps_time" not in reader.header.point_format.dimension_names or not file.points:
            return math.nan
        time_s = float(np.median(reader.read_points(_SAMPLED_POINTS).gps_time))
    # A flight over a week's end may count on past it.
    if -_WEEK_S < time_s < 2 * _WEEK_S:
        return math.nan
    year = _GPS_EPOCH + (time_s + _ADJUSTMENT_S * (time_s < _LATEST_ADJUSTED_S)) / _YEAR_S
    return year if _PLAUSIBLE_YEARS[0] < year < _PLAUSIBLE_YEARS[1] else math.nan


def split_surveys(years: Mapping[LidarFile, float]) -> list[list[LidarFile]]:
    """The undated files form one survey."""
    surveys: list[list[LidarFile]] = []
    for file in sorted((file for file in years if not math.isnan(years[file])), key=years.__getitem__):
        if not surveys or years[file] - years[surveys[-1][-1]] > _LONGEST_PAUSE_YEARS:
            surveys.append([])
        surveys[-1].append(file)
    undated = [file for file in years if math.isnan(years[file])]
    return [*surveys, undated] if undated else surveys
