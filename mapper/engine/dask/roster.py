"""Which workers of a cluster a job can use.

Each worker is examined when it joins. One that passes gets the job's own resource label, which every task asks for.
So no task reaches a GPU worker, a worker with other code, or one that sees another disk under the same path.
"""

import asyncio
import hashlib
import logging
import os
import pickle
import threading
import time
import uuid
from contextlib import suppress
from functools import cache
from importlib import import_module
from pathlib import Path
from typing import Any

from distributed import Client, Scheduler, Worker

import mapper
from mapper.engine.workers import Needs
from mapper.errors import IncompleteError, InputError

GPU_LABEL = "GPU"
_LOOK_EVERY_S, _EAGER_S, _LOOK_AGAIN_S, _QUIET_S = 2, 0.05, 30, 5
_MOST_DECODING_THREADS = 16
_log = logging.getLogger(__name__)


class Roster:
    def __init__(self, client: Client, needs: Needs, wait_s: float) -> None:
        self.label = f"mapper-{uuid.uuid4().hex[:12]}"
        self.cpus: set[str] = set()
        self.routes = needs.device == "cuda"
        """Whether GPU workers run the network."""
        self._client, self._needs, self._wait_s = client, needs, wait_s
        self._gpus: dict[str, str] = {}
        """The host of each address."""
        self._verdicts: dict[str, tuple[str, float]] = {}
        """By address: why a worker was refused, if it was, and when."""
        self._examined: set[str] = set()
        self._whole_at = time.monotonic()
        self._said: set[str] = set()
        self._stopped, self._news = threading.Event(), threading.Event()

    def start(self) -> None:
        """Returns once the cluster has the workers that the job needs."""
        self._client.set_metadata(self.label, self._gpus)
        threading.Thread(target=self._watch, daemon=True).start()
        while self._lacking():
            self.check()
            time.sleep(_EAGER_S)

    def stop(self) -> None:
        self._stopped.set()

    def check(self) -> None:
        """Raises if the scheduler is gone, or some kind of worker has been lacking for too long."""
        if self._client.status != "running":
            raise IncompleteError("The scheduler was lost. Once it is back, the same command resumes.")
        if not (lacking := self._lacking()):
            self._whole_at = time.monotonic()
        elif (waited_s := time.monotonic() - self._whole_at) > self._wait_s:
            reasons = dict.fromkeys(f" A worker {reason}" for reason, _ in list(self._verdicts.values()) if reason)
            raise IncompleteError(
                f"For {self._wait_s:g} s the cluster has had no {lacking}.{''.join(reasons)} "
                "The same command resumes, and --wait gives workers longer to join."
            )
        elif waited_s > _QUIET_S:
            self._say(f"The cluster has no {lacking}. Waiting up to {self._wait_s:g} s for one.")

    def _lacking(self) -> str:
        if not self.cpus:
            return "CPU worker that this job can use"
        return f"GPU worker, started with --resources {GPU_LABEL}=1" if self.routes and not self._gpus else ""

    def _say(self, text: str) -> None:
        if text not in self._said:
            self._said.add(text)
            _log.warning(text)

    def _watch(self) -> None:
        eager_s = _EAGER_S
        while not self._stopped.is_set() and self._client.status == "running":
            self._news.clear()
            # Dask has no one error for a scheduler or a client that is closing. `check` reports those.
            with suppress(Exception):
                self._update(self._client.scheduler_info(n_workers=-1)["workers"])
            eager_s = min(1.5 * eager_s, _LOOK_EVERY_S)
            self._news.wait(eager_s)

    def _update(self, present: dict[str, dict[str, Any]]) -> None:
        labelled = {address for address, worker in present.items() if worker["resources"].get(GPU_LABEL)}
        # Decided once, so that one map is not computed at two precisions.
        if self._needs.device == "auto" and not self._examined:
            self.routes = bool(labelled)
        verdicts = dict(self._verdicts)
        again = {address for address, (why, at) in verdicts.items() if why and time.monotonic() - at > _LOOK_AGAIN_S}
        for address in again | (verdicts.keys() - present.keys()):
            del self._verdicts[address]
        new = (present.keys() - self._examined) | (again & present.keys())
        self._examined |= new
        gpus = labelled if self.routes else set()
        for addresses, is_gpu in ((new - gpus, False), (new & gpus, True)):
            if addresses:
                threading.Thread(target=self._examine, args=(sorted(addresses), is_gpu), daemon=True).start()
        if any(present[address]["nthreads"] > 1 for address in new - gpus):
            self._say("A worker does one task at a time. Start one for each core, with --nworkers N --nthreads 1.")
        passed = {address for address, (why, _) in verdicts.items() if not why and address in present}
        if (hosts := {address: present[address]["host"] for address in passed & gpus}) != self._gpus:
            self._client.set_metadata(self.label, hosts)
        self.cpus, self._gpus = passed - gpus, hosts

    def _examine(self, addresses: list[str], is_gpu: bool) -> None:
        device = self._needs.device
        needs = Needs(device=device) if is_gpu else Needs(self._needs.files, "" if self.routes else device and "cpu")
        answers = {}
        with suppress(Exception):  # as in `_watch`
            arguments = self.label, _code(), pickle.dumps(needs), is_gpu
            answers = self._client.run(_join_job, *arguments, workers=addresses, on_error="return")
            self._client.run_on_scheduler(_offer_waiting_tasks, addresses)
        for address in addresses:
            answer = answers.get(address, ConnectionError())
            if isinstance(answer, OSError):  # it is most likely leaving
                answer = "does not answer."
            elif answer:
                answer = f"cannot load mapper: {answer!r}." if isinstance(answer, Exception) else answer
                self._say(f"Not used: a worker on {address.rpartition(':')[0]} {answer}")
            self._verdicts[address] = answer, time.monotonic()
        self._news.set()


@cache
def _code() -> str:
    """Two builds of one version may give different values."""
    sources = (file.read_text("utf-8") for file in Path(mapper.__file__).parent.rglob("*.py"))
    return hashlib.sha256("".join(sorted(sources)).encode()).hexdigest()


async def _join_job(label: str, code: str, needs: bytes, is_gpu: bool, dask_worker: Worker) -> str:
    """Runs on a worker, and gives the reason why it cannot join, if there is one."""
    if code != _code():
        return f"has another build of mapper ({mapper.__version__}). Install the same one everywhere."
    if obstacle := await asyncio.to_thread(_obstacle, pickle.loads(needs)):
        return obstacle
    if is_gpu:
        (await asyncio.to_thread(import_module, "mapper.engine.dask.gpus")).serve_network(dask_worker)
    else:
        # The LAZ decoder keeps a thread for each core, and a node has a worker for each too.
        os.environ.setdefault("RAYON_NUM_THREADS", str(min(os.process_cpu_count() or 1, _MOST_DECODING_THREADS)))
        await dask_worker.set_resources(**{label: 1})
    return ""


def _offer_waiting_tasks(addresses: list[str], dask_scheduler: Scheduler) -> None:
    """Dask looks at tasks that no worker could take when a worker joins, but not when one gains a resource."""
    for worker in list(dask_scheduler.running):
        if worker.address in addresses:
            waiting = dask_scheduler.bulk_schedule_unrunnable_after_adding_worker(worker)
            dask_scheduler.transitions(waiting, f"mapper-joined-{time.time()}")


def _obstacle(needs: Needs) -> str:
    from mapper.models.network.devices import choose_device

    try:
        for file in needs.files:
            if not file.exists():
                return f"does not find {file.parent} as the client does. Use a shared disk or object storage."
        if needs.device:
            choose_device(needs.device, for_network=True)
    except OSError as error:
        return f"cannot reach {error.filename}: {error.strerror}."
    except InputError as error:
        return f"cannot do its part. {error}"
    return ""
