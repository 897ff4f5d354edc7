"""A web server with scripted faults, and a real S3 server, both on loopback."""

import json
import os
import re
import socket
import subprocess
import threading
import time
from contextlib import contextmanager
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import s3fs

LOOPBACK = "127.0.0.1"


class _Handler(SimpleHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def _misbehaves(self):
        steps = self.server.script.get(Path(self.translate_path(self.path)).name)
        fault = steps.pop(0) if steps else None
        if fault == "hang":
            self.server.closing.wait()
        elif isinstance(fault, int):
            self.send_error(fault)
        return fault is not None

    def do_HEAD(self):
        if not self._misbehaves():
            super().do_HEAD()

    def do_GET(self):
        asked, path = (
            re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", "")),
            Path(self.translate_path(self.path)),
        )
        if self._misbehaves():
            return
        if not (asked and self.server.ranges and path.is_file()):
            super().do_GET()
            return
        data = path.read_bytes()[int(asked[1]) : int(asked[2]) + 1]
        self.send_response(206)
        self.send_header("Content-Length", str(len(data)))
        self.end_headers()
        self.wfile.write(data)
        self.server.sent += len(data)


@contextmanager
def web_server(folder, *, ranges=True):
    """Its `script` lists, by file name, what each next request meets: a status, "hang", "drop" or None."""
    with ThreadingHTTPServer((LOOPBACK, 0), partial(_Handler, directory=folder), bind_and_activate=False) as server:
        server.request_queue_size = 64
        server.server_bind()
        server.server_activate()
        server.url, server.ranges, server.script, server.sent = f"http://{LOOPBACK}:{server.server_port}", ranges, {}, 0
        server.closing = threading.Event()
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        try:
            yield server
        finally:
            server.closing.set()
            server.shutdown()


def free_ports(count):
    sockets = [socket.create_server((LOOPBACK, 0)) for _ in range(count)]
    ports = [own.getsockname()[1] for own in sockets]
    for own in sockets:
        own.close()
    return ports


@contextmanager
def object_store(folder, monkeypatch):
    """SeaweedFS with the bucket `lidar`. The environment points every S3 client at it, with made-up keys."""
    folder.mkdir()
    keys = {"accessKey": "made-up", "secretKey": "also-made-up"}
    (folder / "s3.json").write_text(
        json.dumps({"identities": [{"name": "test", "credentials": [keys], "actions": ["Admin"]}]})
    )
    names = [f"-{part}.port{kind}" for part in ("master", "volume", "filer", "s3") for kind in ("", ".grpc")] + [
        "-s3.port.iceberg"
    ]
    ports = dict(zip(names, free_ports(len(names)), strict=True))
    for name in [name for name in os.environ if name.startswith("AWS_")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://{LOOPBACK}:{ports['-s3.port']}")
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", keys["accessKey"])
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", keys["secretKey"])
    s3fs.S3FileSystem.clear_instance_cache()
    command = [
        "weed",
        "server",
        f"-dir={folder}",
        f"-ip={LOOPBACK}",
        f"-ip.bind={LOOPBACK}",
        "-s3",
        f"-s3.config={folder}/s3.json",
    ]
    command += [
        "-master.telemetry=false",
        "-master.volumeSizeLimitMB=64",
        *(f"{name}={port}" for name, port in ports.items()),
    ]
    with (folder / "log").open("w") as log, subprocess.Popen(command, cwd=folder, stdout=log, stderr=log) as process:
        try:
            _wait_for(ports["-s3.port"], process)
            s3 = s3fs.S3FileSystem(skip_instance_cache=True)
            s3.mkdir("lidar")
            yield s3
        finally:
            process.kill()
            s3fs.S3FileSystem.clear_instance_cache()


def _wait_for(port, process):
    for _ in range(600):
        assert process.poll() is None, "SeaweedFS stopped; see its log"
        with socket.socket() as probe:
            if probe.connect_ex((LOOPBACK, port)) == 0:
                return
        time.sleep(0.1)
    raise TimeoutError("SeaweedFS did not start")
