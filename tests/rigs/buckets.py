"""A real S3 server, rclone's, behind a relay that can be slow or down."""

import os
import random
import socket
import subprocess
import threading
import time
from contextlib import ExitStack, suppress

from tests.rigs.jobs import free_port, wait_until


def has_server():
    return " s3 " in subprocess.getoutput("rclone serve --help")


class S3:
    """`folder` is s3://bucket. `requests` has each one's method and path, as it begins.

    The server caches what it has listed, so change those files through it. Uncached, it can hang.
    """

    def __init__(self, home):
        self.folder, self.requests = home / "bucket", []
        self.delay, self.is_down = 0, False
        self.folder.mkdir(parents=True)
        self._port, self._relay = free_port(), socket.create_server(("127.0.0.1", 0), backlog=128)
        self.environment = {
            "AWS_ENDPOINT_URL": f"http://127.0.0.1:{self._relay.getsockname()[1]}",
            "AWS_ACCESS_KEY_ID": "key",
            "AWS_SECRET_ACCESS_KEY": "secret",
            "AWS_DEFAULT_REGION": "us-east-1",
            "AWS_CONFIG_FILE": os.devnull,
            "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
        }

    def __enter__(self):
        command = ["rclone", "serve", "s3", self.folder.parent, "--addr", f"127.0.0.1:{self._port}"]
        command += ["--auth-key", "key,secret", "--config", os.devnull]
        with ExitStack() as stack:
            stack.callback(self._relay.close)
            stack.callback(self._relay.shutdown, socket.SHUT_RDWR)
            server = stack.enter_context(subprocess.Popen(command, stderr=subprocess.DEVNULL))
            stack.callback(server.kill)
            with socket.socket() as probe:
                wait_until(lambda: probe.connect_ex(("127.0.0.1", self._port)) == 0)
            self._stack = stack.pop_all()
        threading.Thread(target=self._accept, daemon=True).start()
        return self

    def __exit__(self, *_):
        self._stack.close()

    def _accept(self):
        with suppress(OSError):
            while True:
                client = self._relay.accept()[0]
                server = socket.create_connection(("127.0.0.1", self._port))
                for ends in ((client, server, True), (server, client, False)):
                    ends[0].setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                    threading.Thread(target=self._pass_on, args=ends, daemon=True).start()

    def _pass_on(self, source, target, is_request):
        with source, suppress(OSError):
            while (data := source.recv(2**20)) and not self.is_down:
                if is_request and data.startswith((b"GET /", b"PUT /", b"HEAD /", b"DELETE /")):
                    self.requests.append(data.partition(b" HTTP/")[0].decode())
                if not is_request and data.startswith(b"HTTP/1.1 "):
                    time.sleep(self.delay)
                target.sendall(data)
        with suppress(OSError):
            target.shutdown(socket.SHUT_RDWR)


def kill_in_a_bucket(launch, s3, kills):
    """Kill each of that many jobs. Return how many were in the middle of sending a checkpoint."""
    chance, in_uploads = random.Random(0), 0
    s3.delay = 0.01

    def sent(ending=""):
        puts = (it for it in s3.requests if it.startswith("PUT") and "/checkpoints/" in it)
        return [it for it in puts if it.endswith(ending)]

    for number in range(kills):
        s3.requests.clear()
        with launch() as job:
            if number % 10 != 9:  # One kill in ten lands in the start-up.
                wait_until(lambda: sent("checksums.json") or not job.processes[0].is_alive(), 45)
            time.sleep(chance.uniform(0, 1.5 if number % 10 == 9 else 0.6))
            if number % 2 == 0:
                wait_until(lambda: not sent()[-1].endswith("checksums.json"), 30)
            assert job.processes[0].is_alive(), job.last_words
        in_uploads += bool(sent()) and not sent()[-1].endswith("checksums.json")
    s3.delay = 0
    return in_uploads
