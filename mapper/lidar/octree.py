"""The octrees of COPC and EPT, cut into columns that are read like tiles.

Nodes add to each other, so a column needs every node above and below its own. Those above are shared
with other columns and are clipped; they hold a few percent of the points.
"""

import json
import struct
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from mapper.lidar.crs_records import CrsRecords
from mapper.lidar.faults import damaged, naming_faults
from mapper.lidar.header import EPT, MOST_POINTS_A_BYTE, Bounds, Header, opened
from mapper.storage import Location

COLUMN_POINTS = 12_000_000
# Writers aim at some 100,000 points a node, and a depth of 20 parts a continent into metres.
MOST_NODE_POINTS, _DEEPEST = 50_000_000, 32
NODE_SUFFIXES = {"laszip": "laz", "binary": "bin", "zstandard": "zst"}
# COPC 1.0: the first record's centre, half side and root page, and an entry of a page.
_COPC_INFO_AT, _COPC_INFO, _COPC_ENTRY = 429, struct.Struct("<2d8xd8x2Q"), struct.Struct("<4iQ2i")
_PAGE = -1


class Node(NamedTuple):
    depth: int
    x: int
    y: int
    z: int
    points: int = 0
    offset: int = 0
    size: int = 0
    """In bytes of a COPC file."""

    @property
    def name(self) -> str:
        return f"{self.depth}-{self.x}-{self.y}-{self.z}"

    def bounds(self, cube: Bounds) -> Bounds:
        width, height = (cube[2] - cube[0]) / 2**self.depth, (cube[3] - cube[1]) / 2**self.depth
        west, south = cube[0] + self.x * width, cube[1] + self.y * height
        return west, south, cube[0] + (self.x + 1) * width, cube[1] + (self.y + 1) * height


class Column(NamedTuple):
    cube: Bounds
    top: Node
    """Gives its place in the tree."""
    nodes: tuple[Node, ...]

    @property
    def points(self) -> int:
        """With an even share of the nodes above it."""
        return sum(-(-node.points // 4 ** max(self.top.depth - node.depth, 0)) for node in self.nodes)

    def holds(self, x: np.ndarray, y: np.ndarray) -> np.ndarray:
        """Every point lies in exactly one column, even one that rounding has put outside the cube."""
        side = 2**self.top.depth
        at = (np.floor((v - self.cube[k]) / (self.cube[k + 2] - self.cube[k]) * side) for k, v in enumerate((x, y)))
        columns, rows = (index.clip(0, side - 1) for index in at)
        return (columns == self.top.x) & (rows == self.top.y)


def read_ept(file: Location) -> dict[str, Any]:
    with naming_faults(file):
        described = json.loads(file.read_bytes())
        if described["dataType"] not in NODE_SUFFIXES or described.get("hierarchyType", "json") != "json":
            raise damaged(file, "its dataType or hierarchyType is not one of EPT 1.0")
        return described


def describe_ept(file: Location) -> Header:
    described = read_ept(file)
    with naming_faults(file):
        west, south, low, east, north, high = map(float, described.get("boundsConforming") or described["bounds"])
        srs = described.get("srs") or {}
        code = "+".join(str(srs[part]) for part in ("horizontal", "vertical") if srs.get(part))
        crs = f"{srs.get('authority', 'EPSG')}:{code}" if srs.get("vertical") or not srs.get("wkt") else srs["wkt"]
        return Header(
            EPT,
            f"EPT, {described['dataType']}",
            int(described["points"]),
            (west, south, east, north),
            (low, high),
            ((west + east) / 2, (south + north) / 2),
            records=CrsRecords(crs if code or srs.get("wkt") else ""),
        )


def read_tree(file: Location, header: Header, is_wanted: Callable[[Bounds], bool]) -> Column:
    """The nodes whose bounds are wanted. Pages about other nodes are not read."""
    with opened(file) as stream:
        if header.kind == EPT:
            west, south, _, east, north, _ = read_ept(file)["bounds"]
            cube, root = (west, south, east, north), Node(0, 0, 0, 0, _PAGE)
        else:
            stream.seek(_COPC_INFO_AT)
            x, y, half, offset, size = _COPC_INFO.unpack(stream.read(_COPC_INFO.size))
            cube, root = (x - half, y - half, x + half, y + half), Node(0, 0, 0, 0, _PAGE, offset, size)
        if not (np.isfinite(cube).all() and cube[0] < cube[2] and cube[1] < cube[3]):
            raise damaged(file, "its octree has no extent")
        nodes: list[Node] = []
        pages, seen, whole = [root], set(), True
        file_size = stream.seek(0, 2)
        while pages:
            page = pages.pop()
            if page.name in seen or page.offset + page.size > file_size:
                raise damaged(file, f"its page of nodes {page.name} is repeated or cut short")
            seen.add(page.name)
            stream.seek(page.offset)
            for node in _ept_page(file, page) if header.kind == EPT else _copc_page(stream.read(page.size)):
                most = MOST_NODE_POINTS if header.kind == EPT else min(MOST_NODE_POINTS, MOST_POINTS_A_BYTE * node.size)
                if not (0 <= node.depth <= _DEEPEST and _PAGE <= node.points <= most):
                    raise damaged(file, f"its node {node.name} claims {node.points:,} points")
                if not is_wanted(node.bounds(cube)):
                    whole = False
                elif node.points:
                    (pages if node.points == _PAGE else nodes).append(node)
    if whole and (listed := sum(node.points for node in nodes)) != header.points:
        raise damaged(file, f"its nodes hold {listed:,} of its {header.points:,} points")
    return Column(cube, Node(0, 0, 0, 0), tuple(sorted(nodes, key=lambda node: (node.offset, node))))


def _copc_page(data: bytes) -> Iterable[Node]:
    return (
        Node(d, x, y, z, points, offset, size) for d, x, y, z, offset, size, points in _COPC_ENTRY.iter_unpack(data)
    )


def _ept_page(file: Location, page: Node) -> Iterable[Node]:
    listing = file.beside(f"ept-hierarchy/{page.name}.json")
    with naming_faults(listing):
        return [Node._make(map(int, [*name.split("-"), points, 0, 0])) for name, points in listing.read_json().items()]


def split(column: Column, is_wanted: Callable[[Bounds], bool], is_wide: Callable[[Bounds], bool]) -> Iterator[Column]:
    """Quarter a column until each part suits one task."""
    depth, bounds = column.top.depth + 1, column.top.bounds(column.cube)
    if not (column.nodes and is_wanted(bounds)):
        return
    if not is_wide(bounds) and (column.points <= COLUMN_POINTS or all(node.depth < depth for node in column.nodes)):
        yield column
        return
    for east, north in np.ndindex(2, 2):
        top = Node(depth, 2 * column.top.x + east, 2 * column.top.y + north, 0)
        yield from split(Column(column.cube, top, _in_line_with(top, column.nodes)), is_wanted, is_wide)


def _in_line_with(top: Node, nodes: Sequence[Node]) -> tuple[Node, ...]:
    def beneath(node: Node) -> bool:
        return (node.x >> node.depth - top.depth, node.y >> node.depth - top.depth) == (top.x, top.y)

    return tuple(node for node in nodes if node.depth < top.depth or beneath(node))
