"""The bits of the `quality` layer. Their values are part of the product format."""

from enum import IntFlag

# A footprint with less of its area scanned is flagged.
FULL_COVERAGE = 0.9
# A doubt about more of a map than this is a warning.
WORRYING_SHARE = 0.25
# The tallest known tree is 116 m, and a crown over a slope measures somewhat more.
TALLEST_CANOPY_M = 130.0
# Few forests are taller, but one of 20 m is if its heights are feet.
UNUSUAL_CANOPY_M = 60.0
HEIGHT_ADVICE = "Check for files of heights among elevations, and for heights in feet."


class Quality(IntFlag):
    NO_DATA = 1
    PARTIAL_COVERAGE = 2
    NO_GROUND = 4
    IMPLAUSIBLE_HEIGHT = 8
    EXTRAPOLATED = 16
    MASKED = 32
    WATER = 64
    SPARSE = 128
    TERRAIN_JUMP = 256
    UNREAD = 512
    OTHER_SEASON = 1024
    NEW_SITE = 2048
    DENSE = 4096
    # These compare the two surveys of a change.
    UNLIKE_DENSITY = 8192
    UNLIKE_SEASON = 16384
    NOT_LATER = 32768

    @property
    def label(self) -> str:
        return " ".join(str(flag.name).lower() for flag in self)


UNLIKE_SURVEYS = Quality.UNLIKE_DENSITY | Quality.UNLIKE_SEASON | Quality.NOT_LATER
DOUBTS = ~(Quality.NO_DATA | Quality.MASKED | Quality.UNREAD | Quality.WATER | Quality.NEW_SITE)
"""The flags of a value whose interval may not hold."""
