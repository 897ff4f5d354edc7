"""Start a cluster on this machine, or connect to the user's."""

import json
import logging
import os
import signal
import ssl
import sys
import threading
import time
import types
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from multiprocessing import resource_tracker
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import dask.config
from distributed import Client, LocalCluster, Nanny, Security

from mapper.engine.cluster import Tls
from mapper.engine.dask.roster import GPU_LABEL
from mapper.errors import IncompleteError, InputError
from mapper.storage import PathLike

_LOOPBACK = "127.0.0.1"
_CONNECT_S = 30
_DASK_CONFIG = {
    "distributed.worker.profile.enabled": False,
    "distributed.admin.system-monitor.gil.enabled": False,
    # Keeps glibc's default: Dask's own trims the heap so eagerly that every batch faults its pages in again.
    "distributed.nanny.pre-spawn-environ.MALLOC_TRIM_THRESHOLD_": None,
}
_WORKER: dict[str, Any] = {
    "memory_limit": 0,  # tasks bound their own memory, and leave Dask nothing to spill
    "host": _LOOPBACK,
    "silence_logs": logging.CRITICAL,
}
_log = logging.getLogger(__name__)


@contextmanager
def local_cluster(count: int, *, with_gpus: bool) -> Iterator[Client]:
    """`count` CPU workers, and perhaps one more for each GPU."""
    options = _WORKER | {
        "threads_per_worker": 1,  # the LAZ decoder holds the GIL
        "dashboard_address": f"{_LOOPBACK}:0",  # the default listens on every interface
        "scheduler_kwargs": {"dashboard": False},
    }
    with dask.config.set(_DASK_CONFIG), _hidden_main_module(), ExitStack() as stack:
        with _uninterrupted():
            cluster = _cuda_cluster(count, options) if with_gpus else LocalCluster(n_workers=count, **options)
            client = stack.enter_context(Client(stack.enter_context(cluster), set_as_default=False))
        try:
            yield client
        finally:
            with _uninterrupted():
                stack.close()


@contextmanager
def _uninterrupted() -> Iterator[None]:
    """Ctrl-C and SIGTERM take effect after the block, since a cluster that is half started cannot be closed.

    Ctrl-C reaches the whole process group, so workers that are started here never hear it. The client stops them.
    """
    heard: list[int] = []
    with ExitStack() as restore:
        restore.callback(lambda: signal.raise_signal(heard[0]) if heard else None)
        if threading.current_thread() is threading.main_thread():
            for number in (signal.SIGINT, signal.SIGTERM):
                restore.callback(signal.signal, number, signal.signal(number, lambda n, _: heard.append(n)))
        if sys.platform != "win32":
            resource_tracker.ensure_running()  # its start would lift the mask
            mask = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
            restore.callback(signal.pthread_sigmask, signal.SIG_SETMASK, mask)
        yield


def _cuda_cluster(count: int, options: dict[str, Any]) -> LocalCluster:
    from dask_cuda import LocalCUDACluster

    cluster = LocalCUDACluster(resources={GPU_LABEL: 1}, **options)
    cluster.worker_spec |= {f"cpu-{n}": {"cls": Nanny, "options": _WORKER | {"nthreads": 1}} for n in range(count)}
    cluster.scale(len(cluster.worker_spec))
    return cluster


@contextmanager
def _hidden_main_module() -> Iterator[None]:
    """Spawned workers import the caller's script, and so would run it again unless it guards against that."""
    main = sys.modules["__main__"]
    sys.modules["__main__"] = types.ModuleType("__main__")
    try:
        yield
    finally:
        sys.modules["__main__"] = main


@contextmanager
def connect(scheduler: Client | PathLike, tls: Tls, wait_s: float) -> Iterator[Client]:
    """The user's own client stays open."""
    if isinstance(scheduler, Client):
        yield scheduler
        return
    address = os.fspath(scheduler)
    if not address.rpartition(":")[2].rstrip("/").isdecimal():
        address = _address_in(Path(address), wait_s)
    files = {"tls_ca_file": tls.ca_file, "tls_client_cert": tls.cert, "tls_client_key": tls.key}
    given: dict[str, Any] = {name: os.fspath(file) for name, file in files.items() if file}
    security: Any = Security(require_encryption=True, **given) if given else Security()
    if "://" not in address:
        address = f"{'tls' if security.require_encryption else 'tcp'}://{address}"
    if address.startswith("tls://") and not (security.tls_ca_file and security.tls_client_cert):
        raise InputError(f"{address} needs --tls-ca-file, --tls-cert and --tls-key.")
    if address.startswith("tcp://") and security.require_encryption:
        raise InputError(f"TLS is asked for, but {address} has none. Give the address as tls://.")
    if address.startswith("tcp://") and urlsplit(address).hostname not in (_LOOPBACK, "localhost", "::1"):
        _log.warning(f"{address} has no TLS, so anyone who reaches it can run code on its workers.")
    try:
        client = Client(address, security=security, timeout=max(min(wait_s, _CONNECT_S), 1), set_as_default=False)
    except ssl.SSLError as error:
        raise InputError(f"The TLS files do not suit {address}: {error.reason or 'not PEM'}. Check them.") from error
    except ValueError as error:
        raise InputError(f"{address} is not the address of a scheduler: {error}.") from error
    except OSError as error:
        raise IncompleteError(
            f"Cannot connect to the scheduler at {address}. Check that it runs, and that it accepts these TLS files."
        ) from error
    try:
        yield client
    finally:
        with suppress(OSError):
            client.close(timeout=2)


def _address_in(file: Path, wait_s: float) -> str:
    """A batch job often starts beside its scheduler, which has yet to write the file."""
    ends, said = time.monotonic() + wait_s, False
    while True:
        with suppress(OSError, ValueError, LookupError, TypeError):
            return str(json.loads(file.read_bytes())["address"])
        if time.monotonic() > ends or not (file.suffix == ".json" or file.exists()):
            raise InputError(f"--scheduler {file} is neither an address with a port nor the JSON file of a scheduler.")
        if not said:
            _log.info(f"Waiting up to {wait_s:g} s for a scheduler to write {file}.")
        time.sleep(0.2)
        said = True
