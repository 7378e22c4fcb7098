import os
import secrets

# Before NumPy loads: many ranks run as threads of this process.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
os.environ.setdefault("OMP_NUM_THREADS", "1")

import boto3
import hypothesis
import pytest

from tests.support import servers

hypothesis.settings.register_profile("suite", derandomize=True, deadline=None, database=None)
hypothesis.settings.load_profile("suite")

CHANNELS = ["folder", "s3", "redis", "memcached"]


@pytest.fixture(scope="session", autouse=True)
def no_real_aws():
    for name in [name for name in os.environ if name.startswith(("AWS_", "LAMBDAML_"))]:
        del os.environ[name]
    # A service that no fixture has pointed elsewhere meets a closed loopback port.
    os.environ.update(servers.AWS_KEYS, AWS_ENDPOINT_URL=f"http://127.0.0.1:{servers.free_port()}")


@pytest.fixture(autouse=True)
def in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="session")
def s3_server(no_real_aws, tmp_path_factory):
    with servers.s3_server(tmp_path_factory.mktemp("s3")) as server:
        os.environ["AWS_ENDPOINT_URL_S3"] = server.endpoint
        yield server


@pytest.fixture(scope="session")
def s3(s3_server):
    return boto3.client("s3")


@pytest.fixture
def make_bucket(s3):
    def make(name=None):
        name = name or f"bucket-{secrets.token_hex(6)}"
        s3.create_bucket(Bucket=name)
        return name

    return make


@pytest.fixture
def bucket(make_bucket):
    return make_bucket()


@pytest.fixture
def redis_server():
    with servers.redis_server() as server:
        yield server


@pytest.fixture
def memcached_server():
    with servers.memcached_server() as server:
        yield server


@pytest.fixture
def channel_url(request, tmp_path):
    """Makes an empty channel of a kind."""

    def make(kind):
        if kind == "folder":
            return str(tmp_path / "channel")
        if kind == "s3":
            return f"s3://{request.getfixturevalue('bucket')}/channel"
        return f"{kind}://127.0.0.1:{request.getfixturevalue(f'{kind}_server').port}"

    return make


@pytest.fixture(params=CHANNELS)
def channel(request, channel_url):
    return channel_url(request.param)
