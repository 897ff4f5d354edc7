"""A web server with scripted faults, and a real S3 server with a proxy that fails, all on loopback."""

import json
import os
import re
import select
import socket
import socketserver
import subprocess
import threading
import time
from contextlib import contextmanager, suppress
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


def seaweed(folder, host, ports):
    """The command of a server with made-up keys, and the environment that points every S3 client at it."""
    folder.mkdir()
    keys = {"accessKey": "made-up-id", "secretKey": "made-up-secret"}
    identities = [{"name": "test", "credentials": [keys], "actions": ["Admin"]}]
    (folder / "s3.json").write_text(json.dumps({"identities": identities}))
    names = [f"-{part}.port{kind}" for part in ("s3", "master", "volume", "filer") for kind in ("", ".grpc")]
    command = ["weed", "server", f"-dir={folder}", f"-ip={host}", f"-ip.bind={host}", "-s3"]
    command += [f"-s3.config={folder}/s3.json", "-master.telemetry=false", "-volume.max=100"]
    command += ["-master.volumeSizeLimitMB=512"]
    command += [f"{name}={port}" for name, port in zip([*names, "-s3.port.iceberg"], ports, strict=True)]
    return command, {
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_ENDPOINT_URL": f"http://{host}:{ports[0]}",
        "AWS_ACCESS_KEY_ID": keys["accessKey"],
        "AWS_SECRET_ACCESS_KEY": keys["secretKey"],
    }


@contextmanager
def object_store(folder, monkeypatch):
    """SeaweedFS with the bucket `lidar`, for this process and those that it starts."""
    ports = free_ports(9)
    command, environment = seaweed(folder, LOOPBACK, ports)
    for name in [name for name in os.environ if name.startswith("AWS_")]:
        monkeypatch.delenv(name)
    for name, value in environment.items():
        monkeypatch.setenv(name, value)
    s3fs.S3FileSystem.clear_instance_cache()
    with (folder / "log").open("w") as log, subprocess.Popen(command, cwd=folder, stdout=log, stderr=log) as process:
        try:
            _wait_for(ports[0], process)
            address = environment["AWS_ENDPOINT_URL"]
            s3 = s3fs.S3FileSystem(endpoint_url=address, skip_instance_cache=True, use_listings_cache=False)
            s3.mkdir("lidar")
            s3.port, s3.pid = ports[0], process.pid
            yield s3
        finally:
            process.kill()
            s3fs.S3FileSystem.clear_instance_cache()


class _Relay(socketserver.BaseRequestHandler):
    def handle(self):
        with suppress(OSError), socket.create_connection((LOOPBACK, self.server.target)) as store:
            for end in (self.request, store):
                end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            while True:
                source = select.select([self.request, store], [], [])[0][0]
                if not (data := source.recv(1 << 20)):
                    return
                if fault := self.server.fault:
                    self.server.failed += 1
                    if fault == 503 and source is self.request:
                        self.request.sendall(b"HTTP/1.1 503 Slow Down\r\nConnection: close\r\n\r\n")
                    return
                (store if source is self.request else self.request).sendall(data)


@contextmanager
def failing_proxy(port, monkeypatch):
    """Before an S3 server. Its `fault` is None, 503 or "drop", which also loses answers to what was done."""
    with socketserver.ThreadingTCPServer((LOOPBACK, 0), _Relay) as server:
        server.socket.listen(128)
        server.daemon_threads, server.target, server.fault, server.failed = True, port, None, 0
        monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://{LOOPBACK}:{server.server_address[1]}")
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()


def _wait_for(port, process):
    for _ in range(600):
        assert process.poll() is None, "SeaweedFS stopped; see its log"
        with socket.socket() as probe:
            if probe.connect_ex((LOOPBACK, port)) == 0:
                return
        time.sleep(0.1)
    raise TimeoutError("SeaweedFS did not start")
