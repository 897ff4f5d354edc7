"""Any source to batches of raw LAS point records."""

import io
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any, BinaryIO, NamedTuple

import laspy
import lazrs
import numpy as np
from numpy.typing import NDArray

from mapper.lidar.faults import UnreadableError, damaged, naming_faults
from mapper.lidar.header import COPC, EPT, PDAL, is_standard_time, opened, read_las_header
from mapper.lidar.octree import NODE_SUFFIXES, Column, Node, read_ept
from mapper.lidar.pdal import as_las
from mapper.storage import Location

# Small enough to stay in the CPU's cache from the decoder to the strips.
BATCH_POINTS = 200_000
# A sample is the start of some of a file's chunks, which have this many points unless their writer chose otherwise.
_SAMPLED_CHUNKS, _SAMPLED_POINTS, _CHUNK_POINTS = 16, 2000, 50_000
_FETCHING_THREADS, _MOST_CORES, _SHARED_POINTS = 8, 16, 500_000
_Layer = laspy.DecompressionSelection
_NEEDED_LAYERS = _Layer.XY_RETURNS_CHANNEL | _Layer.Z | _Layer.CLASSIFICATION | _Layer.FLAGS | _Layer.GPS_TIME


class Raw(NamedTuple):
    records: NDArray[np.uint8]
    """(points, bytes)"""
    point_format: int
    scales: tuple[float, ...]
    offsets: tuple[float, ...]
    is_standard_time: bool

    @classmethod
    def of(cls, array: np.ndarray, las: laspy.LasHeader) -> Raw:
        records = array.view(np.uint8).reshape(-1, las.point_format.size)
        scales, offsets = tuple(las.scales.tolist()), tuple(las.offsets.tolist())
        return cls(records, las.point_format.id, scales, offsets, is_standard_time(las))


def decode(
    file: Location, kind: str, column: Column | None, filters: str, *, sample: bool, cores: int = 1
) -> Iterator[Raw]:
    """Of a file, or of a column of its octree. A sample is some tens of thousands of points from all over it."""
    if kind == PDAL or filters:
        with as_las(file, filters, is_las=kind != PDAL) as made, opened(made) as stream:
            yield from _sequential(file, stream, sample=sample)
    elif column:
        nodes = column.nodes
        if sample:
            nodes = tuple(sorted(nodes))
            nodes = nodes[: 1 + int(np.searchsorted(np.cumsum([n.points for n in nodes]), _CHUNK_POINTS // 2))]
        yield from _by_node(file, kind, column._replace(nodes=nodes))
    else:
        with opened(file) as stream:
            yield from _sequential(file, stream, sample=sample, seeks=kind != COPC, cores=cores)


def _sequential(
    file: Location, stream: BinaryIO, *, sample: bool = False, seeks: bool = True, cores: int = 1
) -> Iterator[Raw]:
    las = read_las_header(file, stream)
    # Decoding by chunks is nearly a tenth cheaper, even on one core.
    total, shares = las.point_count, not sample and _can_share(las, stream)
    backend = laspy.LazBackend.LazrsParallel if shares else laspy.LazBackend.Lazrs
    stream.seek(0)
    reader = laspy.LasReader(stream, laz_backend=backend, read_evlrs=False, decompression_selection=_NEEDED_LAYERS)
    # A thread takes a chunk, so a batch's size bounds the cores in use.
    step = length = min(cores, _MOST_CORES) * _CHUNK_POINTS if shares else BATCH_POINTS
    if sample and seeks and total > _CHUNK_POINTS:
        step, length = -(-total // (_SAMPLED_CHUNKS * _CHUNK_POINTS)) * _CHUNK_POINTS, _SAMPLED_POINTS
    elif sample:
        step, length, total = _SAMPLED_POINTS, _SAMPLED_POINTS, min(total, _CHUNK_POINTS)
    for done in range(0, total, step):
        if step > length:
            reader.seek(done)
        wanted = min(length, total - done)
        array = reader.read_points(wanted).array
        if len(array) < wanted:
            raise damaged(file, f"it ends after {done + len(array):,} of its {total:,} points")
        yield Raw.of(array, reader.header)


def _can_share(las: laspy.LasHeader, stream: BinaryIO) -> bool:
    """Threads trust the table of chunks, which reading in order does without."""
    if not las.are_points_compressed or las.point_count < _SHARED_POINTS:
        return False
    stream.seek(las.offset_to_point_data)
    end = int.from_bytes(stream.read(8), "little", signed=True)
    stream.seek(las.offset_to_point_data)
    with suppress(lazrs.LazrsError):
        if end > las.offset_to_point_data:
            table = lazrs.read_chunk_table(stream, lazrs.LazVlr(las.vlrs.get("LasZipVlr")[0].record_data))
            points, sizes = zip(*table, strict=True)
            return set(points) == {_CHUNK_POINTS} and stream.tell() + sum(sizes) == end
    return False


def _by_node(file: Location, kind: str, column: Column) -> Iterator[Raw]:
    """Goes on past a missing or damaged node, so that the error can name them all."""
    place_of, decode_node = _ept_nodes(file) if kind == EPT else _copc_nodes(file)
    faults = {}
    pool = ThreadPoolExecutor(_FETCHING_THREADS)
    try:
        fetched = [
            pool.submit(place_of(n).read_bytes, *([n.offset, n.offset + n.size] * bool(n.size))) for n in column.nodes
        ]
        for node in column.nodes:
            try:
                with naming_faults(place_of(node)):
                    raws = list(decode_node(node, fetched.pop(0).result()))
                if (count := sum(len(raw.records) for raw in raws)) != node.points:
                    raise damaged(place_of(node), f"it holds {count:,} of the {node.points:,} points of {node.name}")
            except UnreadableError as error:
                if isinstance(error.__cause__, ConnectionError):  # every other node would wait as long
                    raise
                faults[node.name] = str(error)
            else:
                yield from (_clipped(raw, column) if node.depth < column.top.depth else raw for raw in raws)
    finally:
        pool.shutdown(wait=False, cancel_futures=True)
    if faults:
        raise UnreadableError(next(iter(faults.values())), faults)


def _clipped(raw: Raw, column: Column) -> Raw:
    x, y = (np.ascontiguousarray(raw.records[:, :8]).view("<i4") * raw.scales[:2] + raw.offsets[:2]).T
    return raw._replace(records=raw.records[column.holds(x, y)])


_NodeReader = tuple[Callable[[Node], Location], Callable[[Node, bytes], Iterator[Raw] | Sequence[Raw]]]


def _copc_nodes(file: Location) -> _NodeReader:
    with opened(file) as stream:
        las = read_las_header(file, stream)
    laszip = las.vlrs.get("LasZipVlr")[0].record_data

    def decode_node(node: Node, data: bytes) -> list[Raw]:
        array = np.zeros(node.points * las.point_format.size, np.uint8)
        table = [(node.points, node.size)]
        lazrs.decompress_points_with_chunk_table(data, laszip, array, table, _NEEDED_LAYERS.to_lazrs())
        return [Raw.of(array, las)]

    return lambda _: file, decode_node


def _ept_nodes(file: Location) -> _NodeReader:
    described = read_ept(file)
    encoding = described["dataType"]

    def place_of(node: Node) -> Location:
        return file.beside(f"ept-data/{node.name}.{NODE_SUFFIXES[encoding]}")

    def decode_node(node: Node, data: bytes) -> Iterator[Raw] | list[Raw]:
        if encoding == "laszip":
            return _sequential(place_of(node), io.BytesIO(data))
        if encoding == "zstandard":
            from numcodecs import Zstd

            data = Zstd().decode(data)
        return [_from_schema(data, described)]

    return place_of, decode_node


def _from_schema(data: bytes, described: dict[str, Any]) -> Raw:
    """EPT's own records, laid out as LAS point format 6."""
    schema = {field["name"]: field for field in described["schema"]}
    stored = np.frombuffer(
        data, [(name, f"<{field['type'][0].replace('s', 'i')}{field['size']}") for name, field in schema.items()]
    )
    las = laspy.LasHeader(point_format=6, version="1.4")
    points = laspy.PackedPointRecord.zeros(len(stored), las.point_format)
    low, high = np.reshape(described["bounds"], (2, 3))
    for k, axis in enumerate("XYZ"):
        values = stored[axis] * schema[axis].get("scale", 1.0) + schema[axis].get("offset", 0.0)
        las.scales[k] = schema[axis].get("scale", 10.0 ** np.ceil(np.log10((high[k] - low[k]) / 2e9)))
        las.offsets[k] = schema[axis].get("offset", np.round((low[k] + high[k]) / 2))
        points[axis] = np.rint((values - las.offsets[k]) / las.scales[k])
    names = {
        "ReturnNumber": "return_number",
        "NumberOfReturns": "number_of_returns",
        "Classification": "classification",
        "Withheld": "withheld",
        "GpsTime": "gps_time",
    }
    for theirs in names.keys() & schema.keys():
        points[names[theirs]] = stored[theirs]
    if "ClassFlags" in schema:
        points["withheld"] = stored["ClassFlags"] >> 2 & 1
    return Raw.of(points.array, las)
