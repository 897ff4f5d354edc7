"""Local clusters, the user's clusters, and GPU workers, for which labelled CPU workers stand in."""

import json
import shutil
import subprocess
import sys
import time
import types
from pathlib import Path

import psutil
import pytest
import xarray as xr
from clouds import forest, mapped, open_product, write_tiles
from clusters import DEPLOY, kill, processes
from distributed import Client, LocalCluster

import mapper
from mapper import IncompleteError, InputError
from mapper.api import mapping
from mapper.engine import schedule, tasks
from mapper.engine.cluster import Cluster
from mapper.engine.workers import Needs, worker_count
from mapper.lidar import catalog

GPU = ("--no-nanny", "--resources", "GPU=1")


@pytest.fixture(scope="module")
def tiles(tmp_path_factory):
    return write_tiles(tmp_path_factory.mktemp("tiles"), forest(0, 1400, 120, density=0.5), range(200, 1400, 200), [])


@pytest.fixture(scope="module")
def whole(tiles, tmp_path_factory):
    return mapped(tiles, tmp_path_factory.mktemp("whole"))


@pytest.fixture
def group(tmp_path):
    with processes(tmp_path / "logs") as own:
        yield own


def connected(group, workers):
    client = Client(group.address, set_as_default=False, timeout=60)
    client.wait_for_workers(workers, timeout=120)
    return client


def listening_hosts():
    family = [psutil.Process(), *psutil.Process().children(recursive=True)]
    return {c.laddr.ip for process in family for c in process.net_connections() if c.status == "LISTEN"}


def assert_same_estimates(found, expected):
    exact = ["metrics", "quality", "coverage"]
    xr.testing.assert_identical(found[exact], expected[exact])
    xr.testing.assert_allclose(found.agb_mg_ha, expected.agb_mg_ha, rtol=1e-4)


def test_small_jobs_start_no_cluster():
    assert worker_count(None, points=4_000_000, tasks=9) == 1
    assert worker_count(None, points=10**9, tasks=1) == 1
    assert worker_count(8, points=1000, tasks=3) == 3


def test_a_local_cluster_listens_on_loopback_only_and_leaves_no_worker():
    with Cluster() as cluster:
        workers = cluster.enlist(2, Needs())
        results = list(workers.map(pow, workers.share(2), range(20)))
        family, hosts = psutil.Process().children(recursive=True), listening_hosts()
        spawned = [process for process in family if "spawn_main" in " ".join(process.cmdline())]
    assert sorted(results) == [2**n for n in range(20)]
    assert hosts == {"127.0.0.1"}
    assert len(spawned) == 2
    assert not any(process.is_running() for process in spawned)


def test_an_error_with_a_very_deep_traceback_reaches_the_client():
    with Cluster() as cluster:
        workers = cluster.enlist(2, Needs())
        with pytest.raises(RecursionError, match="On a worker"):
            list(workers.map(eval, workers.share("(lambda f: f(f))(lambda f: f(f))"), [{}]))


@pytest.mark.slow
def test_a_file_that_keeps_killing_workers_fails_alone(tiles, whole, group, tmp_path):
    poison = (
        "import os, mapper.engine.tasks as t\n"
        "t.read_points = lambda tile, *a, read=t.read_points, **k: "
        f"os._exit(1) if tile.location.name == {tiles[3].name!r} else read(tile, *a, **k)"
    )
    group.scheduler()
    group.worker("--preload", poison)
    with pytest.raises(IncompleteError, match=f"Workers died several times on .*{tiles[3].name}"):
        mapper.metrics(tiles, output=tmp_path / "out", scheduler=group.address)
    report = mapper.status(tmp_path / "out")
    assert (report["state"], report["failure_count"]) == ("stopped", 1)
    assert mapper.metrics(tiles, output=tmp_path / "out").points_decoded < whole.point_density.sum() * 400 / 6
    xr.testing.assert_identical(open_product(tmp_path / "out"), whole)


@pytest.mark.slow
def test_a_task_that_outlives_every_worker_is_not_restarted_for_ever(group, monkeypatch):
    monkeypatch.setattr("mapper.engine.dask.workers._MOST_TURNOVERS", 1)
    group.scheduler()
    group.worker("--lifetime", "8s", "--lifetime-restart")
    with Cluster(scheduler=group.address) as cluster:
        workers = cluster.enlist(1, Needs())
        workers.submit(time.sleep, workers.share(100))
        with pytest.raises(IncompleteError, match="longer wall time"):
            workers.collect()


def test_an_address_a_file_and_a_client_serve_while_workers_join_and_leave(
    tiles, whole, group, cli, tmp_path, monkeypatch
):
    group.scheduler("--scheduler-file", tmp_path / "scheduler.json")
    workers = [group.worker("--no-nanny")]

    def replace_the_worker(event):
        if event.stage == "Mapping" and event.done and len(workers) == 1:
            kill(workers[0])
            workers.append(group.worker("--no-nanny"))

    options = {"scheduler": tmp_path / "scheduler.json", "progress": replace_the_worker}
    xr.testing.assert_identical(mapped(tiles, tmp_path / "file", **options), whole)
    assert len(workers) == 2

    assert cli("metrics", *tiles, "-o", "address", "--scheduler", group.address.removeprefix("tcp://"))[0] == 0
    xr.testing.assert_identical(open_product(tmp_path / "address"), whole)

    # Neither headers nor points are read here.
    monkeypatch.setattr(catalog, "_FILES_A_TASK", 2)
    monkeypatch.setattr(catalog, "_read_header", None)
    monkeypatch.setattr(tasks, "read_points", None)
    with connected(group, 1) as client:
        xr.testing.assert_identical(mapped(tiles, tmp_path / "client", scheduler=client), whole)
        assert client.status == "running"
        assert not client.run_on_scheduler(lambda dask_scheduler: any(dask_scheduler.task_metadata.values()))


@pytest.mark.slow
def test_a_cluster_without_fit_workers_says_why_and_does_not_wait_for_ever(tiles, network, group, tmp_path):
    group.scheduler()
    options = {"output": tmp_path / "out", "scheduler": group.address}
    group.worker("--no-nanny")
    with connected(group, 1) as client:
        with pytest.raises(IncompleteError, match="no GPU worker, started with --resources GPU=1"):
            mapper.map(tiles, model=network, device="cuda", wait=20, **options)
        client.run(lambda: setattr(sys.modules["mapper.engine.dask.roster"], "_code", lambda: "other"))
        with pytest.raises(IncompleteError, match=r"no CPU worker .* another build of mapper"):
            mapper.metrics(tiles, wait=3, **options)


def test_tls_is_needed_where_the_scheduler_asks_for_it(tiles, whole, group, tmp_path):
    def files(name):
        subprocess.run([DEPLOY / "certificates.sh", tmp_path / name], check=True, capture_output=True)
        return {
            f"tls_{kind}": tmp_path / name / f"{kind.removesuffix('_file')}.pem" for kind in ("ca_file", "cert", "key")
        }

    right, wrong = files("right"), files("wrong")
    flags = [word for name, file in right.items() for word in ("--" + name.replace("_", "-"), file)]
    group.address = group.address.replace("tcp", "tls")
    group.scheduler(*flags)
    group.worker("--no-nanny", *flags)
    xr.testing.assert_identical(mapped(tiles, tmp_path / "a", scheduler=group.address, **right), whole)
    with pytest.raises(InputError, match="needs --tls-ca-file"):
        mapped(tiles, tmp_path / "b", scheduler=group.address)
    with pytest.raises((InputError, IncompleteError), match="TLS files"):
        mapped(tiles, tmp_path / "b", scheduler=group.address, wait=2, **wrong)


@pytest.mark.parametrize(
    ("options", "said"),
    [
        ({"scheduler": "127.0.0.1:1", "workers": 2}, "not both"),
        ({"scheduler": "node-without-port"}, "neither an address with a port"),
        ({"scheduler": 8786}, "takes an address"),
        ({"tls_cert": __file__}, "Add --scheduler"),
        ({"scheduler": "tls://127.0.0.1:1", "tls_cert": "gone.pem"}, "does not exist"),
    ],
)
def test_mistaken_cluster_options_are_named(tiles, options, said, tmp_path):
    with pytest.raises(InputError, match=said):
        mapper.metrics(tiles, output=tmp_path, **options)


@pytest.mark.slow
def test_the_network_runs_on_the_gpu_worker_of_the_same_node_and_then_on_another(survey, network, group, tmp_path):
    lidar, model = survey / "tiles", shutil.copytree(network, tmp_path / "model")
    mapper.map(lidar, model=model, output=tmp_path / "one", device="cpu")
    group.scheduler()
    group.worker("--no-nanny", "--name", "cpu")
    near = group.worker(*GPU, "--name", "near")
    group.worker(*GPU, "--name", "far", host="127.0.0.2")

    def roles():
        def role(dask_worker):
            from mapper.engine.dask.workers import _fetch

            has_network = "mapper.models.network.runner" in sys.modules
            return dask_worker.name, (has_network, dask_worker.state.executed_count > 0, _fetch.cache_info().misses)

        return dict(client.run(role).values())

    seen = []

    def look_and_kill(event):
        if event.stage == "Mapping" and not event.done:
            shutil.rmtree(model)  # no worker needs the folder
        elif event.stage == "Mapping" and not seen:
            seen.append(roles())
            kill(near)

    with connected(group, 3) as client:
        mapper.map(lidar, model=model, output=tmp_path / "many", scheduler=client, progress=look_and_kill)
        # Each has the network or the tasks, and has fetched the weights or the job once.
        assert seen == [{"cpu": (False, True, 1), "near": (True, False, 1), "far": (False, False, 0)}]
        assert roles()["far"] == (True, False, 1)
        assert dict(client.run(lambda dask_worker: (dask_worker.name, "torch" in sys.modules)).values())["cpu"] is False
    assert_same_estimates(open_product(tmp_path / "many"), open_product(tmp_path / "one"))


@pytest.mark.slow
def test_a_local_gpu_cluster_adds_cpu_workers_to_those_of_dask_cuda(survey, network, tmp_path, monkeypatch):
    """With a stand-in for dask-cuda, whose worker reports a GPU and runs the network on its CPU."""
    pretend = "import mapper.models.network.devices as d; d.choose_device = lambda *_, **__: 'cpu'"
    hosts = []

    def cuda_cluster(**options):
        return LocalCluster(n_workers=1, **options | {"preload": [pretend]})

    mapper.map(survey / "tiles", model=network, output=tmp_path / "one", device="cpu")
    monkeypatch.setitem(sys.modules, "dask_cuda", types.SimpleNamespace(LocalCUDACluster=cuda_cluster))
    monkeypatch.setattr(schedule, "find_spec", bool)
    monkeypatch.setattr(mapping, "choose_device", lambda *_, **__: "cuda")
    mapper.map(
        survey / "tiles",
        model=network,
        output=tmp_path / "many",
        workers=2,
        progress=lambda event: hosts.extend(listening_hosts() if event.stage == "Mapping" else ()),
    )
    assert json.loads(Path(tmp_path, "many/run.json").read_text())["last_run"]["device"] == "GPU workers"
    assert set(hosts) == {"127.0.0.1"}
    assert_same_estimates(open_product(tmp_path / "many"), open_product(tmp_path / "one"))
