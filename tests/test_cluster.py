import os

import psutil
import pytest

from mapper import IncompleteError
from mapper.engine.cluster import start_workers, worker_count


def test_small_jobs_start_no_cluster():
    assert worker_count(None, points=4_000_000, tasks=9) == 1
    assert worker_count(None, points=10**9, tasks=1) == 1
    assert worker_count(8, points=1000, tasks=3) == 3


def test_a_local_cluster_listens_on_loopback_only_and_leaves_no_worker():
    with start_workers(2, 10) as workers:
        results = list(workers.map(lambda shared, n: (shared + n, os.getpid()), range(20)))
        family = [psutil.Process(), *psutil.Process().children(recursive=True)]
        hosts = {c.laddr.ip for process in family for c in process.net_connections() if c.status == "LISTEN"}
    assert sorted(value for value, _ in results) == list(range(10, 30))
    assert hosts == {"127.0.0.1"}
    assert not any(psutil.pid_exists(pid) for _, pid in results)


def test_a_task_that_keeps_killing_workers_ends_the_run_with_a_message():
    with pytest.raises(IncompleteError, match="Workers died"), start_workers(2, 1) as workers:
        workers.submit(os._exit).result(timeout=120)
