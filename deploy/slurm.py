"""Run a mapper command on Slurm jobs, which are replaced as their wall time runs out.

python deploy/slurm.py --jobs 20 --cores 32 -- map LIDAR --model MODEL -o OUT
"""

import argparse
import os
import shlex
import signal
import subprocess
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

HERE = Path(__file__).resolve().parent
# The jobs inherit this, and Dask reads it on import.
os.environ.setdefault("DASK_CONFIG", str(HERE / "dask.yaml"))

from dask_jobqueue import SLURMCluster  # noqa: E402
from distributed import Security  # noqa: E402

NO_DASHBOARD = ["--no-dashboard", "--dashboard-address", "127.0.0.1:0"]
LONGEST_MARGIN_S, LOOK_EVERY_S = 300, 20


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    parser.add_argument("command", nargs="+", help="after --, the arguments of `mapper map` or `mapper metrics`")
    parser.add_argument("--jobs", type=int, default=4, help="at a time")
    parser.add_argument("--cores", type=int, default=16, help="of a job")
    parser.add_argument("--gpus", type=int, default=0, help="of a job; each takes one of its cores")
    parser.add_argument("--gb-per-core", type=float, default=2, help="memory")
    parser.add_argument("--minutes", type=int, default=240, help="wall time of a job")
    parser.add_argument("--partition", help="as in sbatch")
    parser.add_argument("--account", help="as in sbatch")
    parser.add_argument("--interface", help="the network that the nodes share, such as ib0")
    parser.add_argument("--logs", type=Path, default=Path("slurm-logs"), help="a folder that all nodes see")
    options = parser.parse_args()
    if not 0 <= options.gpus < options.cores:
        parser.error("--cores must be more than --gpus, since CPU workers feed the GPUs")
    return options


def start_cluster(options: argparse.Namespace, private: Path, tls: dict[str, str]) -> SLURMCluster:
    wall_s = 60 * options.minutes
    margin_s = min(wall_s // 6, LONGEST_MARGIN_S)
    # Workers leave before Slurm kills them, and not all at once.
    leaving = ["--lifetime", f"{wall_s - 2 * margin_s}s", "--lifetime-stagger", f"{margin_s}s", *NO_DASHBOARD]
    gpu_worker = [sys.executable, "-m", "dask", "worker", "--scheduler-file", str(private / "scheduler.json")]
    gpu_worker += ["--resources", "GPU=1", "--nthreads", "1", "--memory-limit", "0", *leaving, *flags(tls)]
    gpu_worker += ["--interface", options.interface] if options.interface else []
    own_gpu = 'CUDA_VISIBLE_DEVICES=$(echo "$CUDA_VISIBLE_DEVICES" | cut -d, -f{})'
    roles = {f"tls_{role}_{kind}": tls[kind] for role in ("scheduler", "worker", "client") for kind in ("cert", "key")}
    return SLURMCluster(
        cores=options.cores - options.gpus,
        processes=options.cores - options.gpus,  # the LAZ decoder holds the GIL
        job_cpu=options.cores,
        memory=f"{options.cores * options.gb_per_core}GB",
        walltime=str(options.minutes),
        queue=options.partition,
        account=options.account,
        interface=options.interface,
        job_name="mapper",
        log_directory=str(options.logs),
        job_extra_directives=[f"--gres=gpu:{options.gpus}"] if options.gpus else [],
        job_script_prologue=[f"{own_gpu.format(n + 1)} {shlex.join(gpu_worker)} &" for n in range(options.gpus)],
        worker_extra_args=[*leaving, "--memory-limit", "0"],
        security=Security(require_encryption=True, tls_ca_file=tls["ca-file"], **roles),
        scheduler_options={
            "dashboard": False,
            "dashboard_address": NO_DASHBOARD[-1],
            "scheduler_file": str(private / "scheduler.json"),
        },
    )


def flags(tls: dict[str, str]) -> list[str]:
    return [word for kind, file in tls.items() for word in (f"--tls-{kind}", file)]


def keep_jobs(cluster: SLURMCluster, command: subprocess.Popen[bytes], options: argparse.Namespace) -> int:
    """Until the command ends. Dask's own `adapt` does not notice that a job of several workers has ended."""
    has_joined = False
    while True:
        cluster.scale(jobs=options.jobs)
        with suppress(subprocess.TimeoutExpired):
            return command.wait(LOOK_EVERY_S)
        has_joined |= bool(cluster.scheduler.workers)
        submitted = dict(cluster.workers)
        queue = subprocess.run(["squeue", "--me", "--noheader", "--format=%i"], capture_output=True, text=True)
        for name, job in submitted.items():
            if not queue.returncode and job.job_id and job.job_id not in queue.stdout.split():
                if not has_joined:
                    sys.exit(f"Job {job.job_id} ended before any worker joined. See its log in {options.logs}.")
                if spec := cluster.worker_spec.pop(name, None):  # a new name has it submitted again
                    cluster.worker_spec[f"after-{job.job_id}"] = spec


def main() -> int:
    options = parse_options()
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(128 + signal.SIGTERM))  # so that the jobs are cancelled
    options.logs.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix="keys-", dir=options.logs.resolve()) as private:
        subprocess.run([HERE / "certificates.sh", f"{private}/tls"], check=True, capture_output=True)
        tls = {kind: f"{private}/tls/{kind.removesuffix('-file')}.pem" for kind in ("ca-file", "cert", "key")}
        with start_cluster(options, Path(private), tls) as cluster:
            # Jobs may be queued for long. The user's own options come later, and so win.
            own = ["--scheduler", cluster.scheduler_address, "--wait", "86400", *flags(tls)]
            own += ["--device", "cuda"] if options.gpus else []
            name, *arguments = options.command
            with subprocess.Popen([sys.executable, "-m", "mapper", name, *own, *arguments]) as command:
                try:
                    return keep_jobs(cluster, command, options)
                finally:
                    command.terminate()


if __name__ == "__main__":
    sys.exit(main())
