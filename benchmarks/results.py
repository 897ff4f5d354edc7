"""The figures that every benchmark adds to one table."""

import json
import os

FILE_VARIABLE = "MAPPER_BENCH_RESULTS"
FLOOR = "decoding alone"


def record(job: str, own: float, unit: str, beside: dict[str, float | None]) -> None:
    """Less is better. `beside` holds the same figure of each peer or floor, or None for one that is missing."""
    if file := os.environ.get(FILE_VARIABLE):
        with open(file, "a") as stream:
            print(json.dumps({"job": job, "own": own, "unit": unit, "beside": beside}), file=stream)
