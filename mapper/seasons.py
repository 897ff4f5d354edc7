"""Whether two sets of flights differ as leaf-on does from leaf-off, judged by their months alone."""

from collections.abc import Iterable, Sequence

_TROPIC_DEGREES = 23.5
_LEAF_ON = range(5, 11)
# A season is known if this share of the reference was flown in it, and a survey differs if this share of it is not.
_KNOWN_SHARE, _DIFFERING_SHARE = 0.1, 1 / 3


def northern_months(months: Iterable[int], latitude: float) -> list[int]:
    """The months of the same season in the north. The tropics have none.

    >>> northern_months([1, 7], -40), northern_months([1, 7], 5)
    ([7, 1], [])
    """
    return [(month + 6 * (latitude < 0) - 1) % 12 + 1 for month in months if abs(latitude) > _TROPIC_DEGREES]


def is_other_season(months: Sequence[int], reference: Sequence[int]) -> bool:
    """Both are northern months. Neighbouring months are alike, and what is undated differs from nothing.

    >>> [is_other_season([month], [7, 8, 10]) for month in (3, 5, 11)]
    [True, False, False]
    """

    def is_known(month: int) -> bool:
        alike = sum((m in _LEAF_ON) == (month in _LEAF_ON) or abs(m - month) == 1 for m in reference)
        return alike >= _KNOWN_SHARE * len(reference)

    return bool(months) and sum(not is_known(month) for month in months) >= _DIFFERING_SHARE * len(months)
