"""Real servers on free loopback ports."""

import os
import shutil
import socket
import subprocess
import sys
import time
import urllib.request
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

ROOT = Path(__file__).parents[2]
AWS_KEYS = {
    "AWS_ACCESS_KEY_ID": "testing",
    "AWS_SECRET_ACCESS_KEY": "testing-secret",
    "AWS_DEFAULT_REGION": "us-east-1",
    "AWS_EC2_METADATA_DISABLED": "true",
    "AWS_CONFIG_FILE": os.devnull,
    "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
}


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def find(program):
    folders = [
        ROOT / ".tools/servers/bin",
        ROOT / ".tools/ministack/bin",
        Path(sys.executable).parent,
        os.environ["PATH"],
    ]
    return shutil.which(program, path=os.pathsep.join(map(str, folders)))


def require(program):
    if path := find(program):
        return path
    (pytest.fail if os.environ.get("CI") else pytest.skip)(f"{program} is not installed; `make test` installs it")
    return None


def wait_until(condition, seconds=30, what="the condition"):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, f"{what} did not come about within {seconds} s"
        time.sleep(0.02)
    return value


class Server:
    def __init__(self, command, port, *, environment=None, health=None, folder=None, host="127.0.0.1"):
        self.host, self.port = host, port
        self.endpoint = f"http://127.0.0.1:{port}"
        self._command, self._health, self._folder = [str(word) for word in command], health, folder
        self._environment = os.environ | (environment or {})
        self.start()

    def start(self):
        self._process = subprocess.Popen(
            self._command, env=self._environment, cwd=self._folder, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
        )
        wait_until(self._answers, 60, self._command[0])

    def _answers(self):
        assert self._process.poll() is None, f"{self._command} exited"
        try:
            socket.create_connection((self.host, self.port), 1).close()
            if self._health:
                urllib.request.urlopen(self.endpoint + self._health, timeout=2).close()
        except OSError:
            return False
        return True

    def stop(self):
        if self._process.poll() is None:
            for child in psutil.Process(self._process.pid).children(recursive=True):
                with suppress(psutil.NoSuchProcess):
                    child.kill()
        self._process.kill()
        self._process.wait()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.stop()


def redis_server(*options, folder=None, tls=None, host="127.0.0.1", port=None):
    port = port or free_port()
    ports = ["--port", port]
    if tls:
        ports = ["--port", 0, "--tls-port", port, "--tls-cert-file", tls, "--tls-key-file", tls]
        ports += ["--tls-auth-clients", "no"]
    return Server(
        [require("redis-server"), "--bind", host, "--save", "", *ports, *options], port, folder=folder, host=host
    )


def memcached_server(*options, host="127.0.0.1", port=None):
    port = port or free_port()
    user = ["-u", "root"] if os.geteuid() == 0 else []
    return Server([require("memcached"), "-l", host, "-p", port, "-U", 0, *user, *options], port, host=host)


def thrift_server(*options, environment=None, host="127.0.0.1", port=None):
    port = port or free_port()
    command = [sys.executable, "-m", "lambdaml", "serve", "--host", host, "--port", port, *options]
    return Server(command, port, environment=environment, host=host)


def moto_server():
    port = free_port()
    return Server([require("moto_server"), "-H", "127.0.0.1", "-p", port], port, health="/moto-api/data.json")


def ministack_server(folder):
    port = free_port()
    environment = {
        "BIND_HOST": "127.0.0.1",
        "GATEWAY_PORT": str(port),
        "IOT_MTLS_ENABLED": "0",
        "SFTP_ENABLED": "0",
        "DOCKER_HOST": "unix:///nonexistent",
        "TMPDIR": str(folder),
        # Its functions inherit these, and must not be sent to another test's server.
        "AWS_ENDPOINT_URL": f"http://127.0.0.1:{port}",
    }
    environment |= {name: environment["AWS_ENDPOINT_URL"] for name in os.environ if name.startswith("AWS_ENDPOINT_URL")}
    return Server([require("ministack")], port, environment=environment, health="/_ministack/health", folder=folder)


def s3_server(folder):
    if not (minio := find("minio")):
        return moto_server()
    port = free_port()
    environment = {
        "MINIO_ROOT_USER": AWS_KEYS["AWS_ACCESS_KEY_ID"],
        "MINIO_ROOT_PASSWORD": AWS_KEYS["AWS_SECRET_ACCESS_KEY"],
        "MINIO_UPDATE": "off",
        "MINIO_BROWSER": "off",
    }
    command = [minio, "server", folder / "data", "--certs-dir", folder / "certs", "--address", f"127.0.0.1:{port}"]
    return Server([*command, "--quiet"], port, environment=environment, health="/minio/health/cluster")
