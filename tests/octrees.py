"""COPC and EPT with many small nodes, written from their specifications."""

import io
import json
import struct

import laspy
import lazrs
import numpy as np
import pyproj
from clouds import ATTRIBUTES, CRS, X0, Y0, write_las
from numcodecs import Zstd

SIDE_M = 512
_SCHEMA = dict(zip(ATTRIBUTES, ("ReturnNumber", "NumberOfReturns", "Classification", "GpsTime"), strict=True))


def nodes_of(cloud):
    """Masks by depth, x, y and z. Each level holds four times the points of the one above."""
    depths = np.random.default_rng(0).choice(4, len(cloud), p=np.array([1, 4, 16, 64]) / 85)
    at = (
        (cloud[axis] - corner * 1000 << depths) // (SIDE_M * 1000)
        for axis, corner in zip("xyz", (X0, Y0, 0), strict=True)
    )
    keys, numbers = np.unique(np.column_stack([depths, *at]), axis=0, return_inverse=True)
    return {tuple(key): numbers == number for number, key in enumerate(keys.tolist())}


def pages_of(nodes):
    """Those from depth 2 are in a page of their own, for each node of that depth."""
    pages = {(0, 0, 0, 0): []}
    for key in nodes:
        top = (2, *(index >> key[0] - 2 for index in key[1:])) if key[0] >= 2 else (0, 0, 0, 0)
        pages.setdefault(top, []).append(key)
    return pages


def write_ept(folder, cloud, encoding="laszip"):
    def name(key):
        return "-".join(map(str, key))

    nodes = nodes_of(cloud)
    (folder / "ept-hierarchy").mkdir(parents=True)
    (folder / "ept-data").mkdir()
    for key, inside in nodes.items():
        if encoding == "laszip":
            write_las(folder / f"ept-data/{name(key)}.laz", cloud[inside], crs=None)
        else:
            data = cloud[inside].tobytes()
            suffix, data = ("bin", data) if encoding == "binary" else ("zst", Zstd().encode(data))
            (folder / f"ept-data/{name(key)}.{suffix}").write_bytes(data)
    pages = pages_of(nodes)
    for top, keys in pages.items():
        entries = {name(key): int(nodes[key].sum()) for key in keys} | {name(k): -1 for k in pages if k[0] > top[0]}
        (folder / f"ept-hierarchy/{name(top)}.json").write_text(json.dumps(entries))
    schema = [{"name": axis, "type": "signed", "size": 8, "scale": 0.001} for axis in "XYZ"]
    schema += [
        {"name": _SCHEMA[name], "type": "float" if kind == "f8" else "unsigned", "size": int(kind[1])}
        for name, kind in ATTRIBUTES.items()
    ]
    described = {
        "bounds": [X0, Y0, 0, X0 + SIDE_M, Y0 + SIDE_M, SIDE_M],
        "boundsConforming": [end(cloud[axis]) / 1000 for end in (np.min, np.max) for axis in "xyz"],
        "dataType": encoding,
        "points": len(cloud),
        "schema": schema,
        "srs": {"authority": "EPSG", "horizontal": CRS[5:]},
    }
    (folder / "ept.json").write_text(json.dumps(described))
    return folder


def write_copc(path, cloud):
    las, nodes = laspy.read(write_las(path, cloud, version="1.4", point_format=6)), nodes_of(cloud)
    laszip = lazrs.LazVlr.new_for_compression(6, 0, True)
    header = las.header
    header.vlrs[:] = [
        laspy.VLR("copc", 1, record_data=bytes(160)),
        laspy.VLR("laszip encoded", 22204, record_data=laszip.record_data()),
        laspy.vlrs.known.WktCoordinateSystemVlr(pyproj.CRS(CRS).to_wkt()),
    ]
    header.are_points_compressed, stream = True, io.BytesIO()
    header.write_to(stream)
    compressor = lazrs.LasZipCompressor(stream, laszip)
    compressor.compress_chunks([las.points.array[inside].tobytes() for inside in nodes.values()])
    compressor.done()
    stream.seek(header.offset_to_point_data)
    at, entries = header.offset_to_point_data + 8, {}
    for key, (points, size) in zip(nodes, lazrs.read_chunk_table(stream, laszip), strict=False):
        entries[key], at = struct.pack("<4iQ2i", *key, at, size, points), at + size
    records_at = stream.seek(0, io.SEEK_END)
    pages = {top: b"".join(map(entries.get, keys)) for top, keys in pages_of(nodes).items()}
    root, body = pages.pop((0, 0, 0, 0)), b""
    for top, page in pages.items():
        root, body = root + struct.pack("<4iQ2i", *top, records_at + 60 + len(body), len(page), -1), body + page
    stream.write(struct.pack("<2x16sHQ32x", b"copc", 1000, len(body + root)) + body + root)
    half = SIDE_M / 2
    data = bytearray(stream.getvalue())
    struct.pack_into("<QI", data, 235, records_at, 1)
    struct.pack_into("<5d2Q", data, 429, X0 + half, Y0 + half, half, half, 4, records_at + 60 + len(body), len(root))
    path.write_bytes(data)
    return path
