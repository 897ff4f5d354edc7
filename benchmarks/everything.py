"""Run every benchmark, and write one table and its charts as WORK/results.md."""

import argparse
import compileall
import json
import os
import platform
import re
import shlex
import subprocess
import sys
from pathlib import Path

from matplotlib.figure import Figure
from results import FILE_VARIABLE, FLOOR

ROOT = Path(__file__).parents[1]
# Each script, and the options of this one that it takes.
SCRIPTS = {
    "throughput": ("work", "rscript", "lasr_python"),
    "inputs": ("work", "rscript", "lasr_python"),
    "commands": ("work",),
    "products": ("work",),
    "archives": ("work", "rscript"),
    "costs": ("work",),
    "country": ("work",),
    "fitting_speed": ("work", "brms_rscript"),
    "network_speed": ("work", "minkowski_python"),
    "precision": ("work",),
    "accuracy": ("work",),
    "network_accuracy": ("work",),
    "intervals": (),
    "soak": (),
}
PEERS = ("lidR", "lasR", "PDAL", "brms", "MinkowskiEngine")


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("work", type=Path, help="folder for inputs and outputs, of up to 60 GB")
    parser.add_argument("--only", nargs="*", choices=SCRIPTS, default=list(SCRIPTS), help="others keep their figures")
    parser.add_argument("--rscript", help="command of an R that has lidR and terra")
    parser.add_argument("--lasr-python", help="command of a Python that has pylasr")
    parser.add_argument("--brms-rscript", help="Rscript that has lme4, brms and jsonlite")
    parser.add_argument("--minkowski-python", help="command of a Python that has MinkowskiEngine and mamba-ssm")
    return parser.parse_args()


def run(script: str, options: argparse.Namespace, environment: dict[str, str]) -> None:
    command, figures = [sys.executable, ROOT / f"benchmarks/{script}.py"], options.work / f"results/{script}.jsonl"
    for name in filter(vars(options).get, SCRIPTS[script]):
        flag = "--" + name.removeprefix("brms_").replace("_", "-")
        command += [options.work] if name == "work" else [flag, getattr(options, name)]
    figures.parent.mkdir(parents=True, exist_ok=True)
    figures.write_text("")
    print(f"Running {script}", flush=True)
    with figures.with_suffix(".txt").open("w") as log:
        if subprocess.run(command, env=environment | {FILE_VARIABLE: str(figures)}, stdout=log).returncode:
            print(f"{script} failed, so its figures are incomplete.", file=log)
            print(f"{script} failed.")


def hardware() -> str:
    info = Path("/proc/cpuinfo")
    found = re.search(r"model name\s*: (.*)", info.read_text()) if info.exists() else None
    return f"{os.cpu_count()} cores of {found[1] if found else platform.machine()}, Python {platform.python_version()}"


def chart(rows: list[dict], names: tuple[str, ...], title: str, file: Path) -> str:
    """Of how many times as long each of `names` takes."""
    if not (rows := [row for row in rows if any(map(row["beside"].get, names))]):
        return ""
    figure = Figure(figsize=(8, 1.2 + 0.28 * len(rows)), layout="constrained")
    axes = figure.subplots()
    for name in names:
        if found := [(row["beside"][name] / row["own"], y) for y, row in enumerate(rows) if row["beside"].get(name)]:
            axes.scatter(*zip(*found, strict=True), label=name, zorder=3)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set_yticks(range(len(rows)), [row["job"] for row in rows])
    axes.set(xscale="log", xlabel=title, ylim=(len(rows) - 0.5, -0.5))
    axes.xaxis.set_major_formatter("{x:g}")
    axes.xaxis.set_minor_formatter(lambda x, _: f"{x:g}" if f"{x:e}"[0] in "235" else "")
    axes.grid(color="0.9", which="both")
    figure.legend(loc="outside upper center", ncols=len(names), frameon=False)
    figure.savefig(file, dpi=110)
    return f"![{title}]({file.name})"


def table(rows: list[dict]) -> str:
    lines = ["| Job | mapper | Unit | Beside it, and how many times as long that takes |", "|---|---|---|---|"]
    for row in rows:
        beside = (f"{n}: {v:.1f}, {v / row['own']:.2f}×" if v else f"{n}: missing" for n, v in row["beside"].items())
        lines.append(f"| {row['job']} | {row['own']:.1f} | {row['unit']} | {'; '.join(beside)} |")
    return "\n".join(lines)


def main() -> None:
    options = parse_options()
    data = Path(os.environ.get("MAPPER_DATA", ROOT.parent / "shared/data"))
    environment = {name: value for name, value in os.environ.items() if name != "MAPPER_DATA"}
    environment |= {"PYTHONPATH": str(ROOT / "tests")} | ({"MAPPER_DATA": str(data)} if data.is_dir() else {})
    compileall.compile_dir(ROOT / "mapper", quiet=1)  # as an installer does
    for script in options.only:
        run(script, options, environment)
    logs = [log for script in SCRIPTS if (log := options.work / f"results/{script}.txt").exists()]
    rows = [json.loads(line) for log in logs for line in log.with_suffix(".jsonl").read_text().splitlines()]
    source = "Tiles are made from real points." if data.is_dir() else "**There is no real data, so all is simulated.**"
    parts = [
        f"# Benchmarks\n\n{hardware()}. {source}\n\n```sh\npython {shlex.join(sys.argv)}\n```",
        table(rows),
        chart(rows, PEERS, "The peer's time over mapper's", options.work / "peers.png"),
        chart(rows, (FLOOR,), "The floor's time over mapper's", options.work / "floor.png"),
        *(f"## {log.stem}\n\n{log.read_text()}" for log in logs),
    ]
    (options.work / "results.md").write_text("\n\n".join(filter(None, parts)))
    print(f"{table(rows)}\n\n{source} All of it, with charts: {options.work / 'results.md'}")


if __name__ == "__main__":
    main()
