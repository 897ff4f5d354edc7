"""A cluster whose every process has a network namespace of its own, and no folder in common."""

import os
import shutil
import subprocess
import sys
import uuid
from contextlib import contextmanager

import pytest
import xarray as xr
from clouds import open_product
from clusters import DEPLOY, processes
from servers import seaweed

import mapper

HOSTS = ("store", "scheduler", "client", "cpu1", "cpu2", "gpu")
ADDRESSES = {name: f"10.77.0.{number}" for number, name in enumerate(HOSTS, 1)}
COPY = """
import s3fs, sys, time
s3 = s3fs.S3FileSystem()
for _ in range(60):
    try:
        s3.mkdirs("lidar", exist_ok=True)
        break
    except Exception:
        time.sleep(1)
getattr(s3, sys.argv[1])(*sys.argv[2:], recursive=True)
"""

pytestmark = pytest.mark.skipif(
    os.geteuid() or not all(map(shutil.which, ("ip", "weed", "openssl"))),
    reason="needs root, and the programs ip, weed and openssl",
)


@contextmanager
def namespaces():
    """Joined by a bridge, and to nothing else. Gives the words that run a command on each."""
    names = {host: f"mapper-{uuid.uuid4().hex[:8]}" for host in ("hub", *HOSTS)}

    def ip(host, words):
        subprocess.run(["ip", "-n", names[host], *words.split()], check=True)

    try:
        for name in names.values():
            subprocess.run(["ip", "netns", "add", name], check=True)
        ip("hub", "link add hub up type bridge")
        for host, address in ADDRESSES.items():
            ip("hub", f"link add {host} up master hub type veth peer name wire netns {names[host]}")
            for words in (f"address add {address}/24 dev wire", "link set wire up", "link set lo up"):
                ip(host, words)
        yield {host: ["ip", "netns", "exec", name] for host, name in names.items()}
    finally:
        for name in names.values():
            subprocess.run(["ip", "netns", "delete", name], check=False)


@pytest.mark.slow
def test_separate_hosts_with_tls_and_s3_give_the_map_of_one_process(survey, model, network, tmp_path, monkeypatch):
    data = tmp_path / "data"
    for name, folder in (("tiles", survey / "tiles"), ("model", model), ("network", network)):
        shutil.copytree(folder, data / name)
    subprocess.run([DEPLOY / "certificates.sh", tmp_path / "tls"], check=True, capture_output=True)
    tls = [f"--tls-{kind}={tmp_path}/tls/{kind.removesuffix('-file')}.pem" for kind in ("ca-file", "cert", "key")]
    command, environment = seaweed(tmp_path / "store", ADDRESSES["store"], range(8333, 8342))
    for name in [name for name in os.environ if name.startswith("AWS_")]:
        monkeypatch.delenv(name)
    for name, value in environment.items():
        monkeypatch.setenv(name, value)

    with namespaces() as on, processes(tmp_path / "logs") as group:
        # `ip netns exec` also gives a process its own mounts, so each sees an empty folder of its own.
        blind = ["sh", "-c", 'mount -t tmpfs tmpfs "$0" && TMPDIR=$0 exec "$@"', data]
        group.address = f"tls://{ADDRESSES['scheduler']}:8786"
        group.start(*on["store"], *command)
        group.scheduler(*tls, prefix=on["scheduler"] + blind)
        for host in ("cpu1", "cpu2", "gpu"):
            label = ["--resources", "GPU=1"] * (host == "gpu")
            group.worker(*tls, *label, host=ADDRESSES[host], prefix=on[host] + blind)

        def run(process):
            return process.wait(600), process.log.read_text()

        def copy(*arguments):
            status, said = run(group.start(*on["client"], sys.executable, "-c", COPY, *arguments))
            assert status == 0, said

        copy("put", f"{data}/tiles/", "lidar/tiles/")
        for kind in ("model", "network"):
            options = ["--model", data / kind, "--scheduler", group.address, *tls, "--scratch", "s3://lidar/scratch"]
            status, said = run(
                group.mapper("map", "s3://lidar/tiles", "-o", f"s3://lidar/{kind}", *options, prefix=on["client"])
            )
            assert status == 0, said
            copy("get", f"lidar/{kind}/", f"{tmp_path}/{kind}/")
            mapper.map(survey / "tiles", model=data / kind, output=tmp_path / f"one {kind}", device="cpu", workers=1)
            found, expected = open_product(tmp_path / kind), open_product(tmp_path / f"one {kind}")
            xr.testing.assert_identical(found[["metrics", "quality"]], expected[["metrics", "quality"]])
            xr.testing.assert_allclose(found.agb_mg_ha, expected.agb_mg_ha, rtol=1e-4)
        assert "runs on the cluster's GPU workers" in said

        # A path that means another disk on each host must not give a product.
        options = ["--scheduler", group.address, *tls, "--wait", 5]
        status, said = run(
            group.mapper("metrics", "s3://lidar/tiles", "-o", data / "out", *options, prefix=on["client"])
        )
        assert (status, "Use a shared disk or object storage" in said) == (1, True), said

    for file in (*(tmp_path / "logs").glob("*.log"), *(tmp_path / "network").rglob("*.json")):
        assert environment["AWS_SECRET_ACCESS_KEY"] not in file.read_text()
