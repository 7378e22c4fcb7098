import fcntl
import json
import os
import secrets
import shutil
import signal
import subprocess
from contextlib import ExitStack, closing

# Before NumPy loads: many ranks run as threads of this process.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
os.environ.setdefault("OMP_NUM_THREADS", "1")

import boto3
import hypothesis
import pytest

from lambdaml.aws.image import write_context
from lambdaml.aws.package import Additions
from lambdaml.aws.runtime import Runtime
from lambdaml.aws.sources import code_version
from tests.support import local_lambda, servers
from tests.support.channels import CHANNELS
from tests.support.commands import cli
from tests.support.jobs import Job
from tests.support.template import Template

# `make test-quick` runs these folders, except the tests marked `lengthy`. Elsewhere it runs the tests marked `quick`.
QUICK_FOLDERS = {"algorithms", "data", "features", "models", "runtime", "server", "stores", "sync"}

hypothesis.settings.register_profile("suite", derandomize=True, deadline=None, database=None)
hypothesis.settings.load_profile("suite")

# A shell starts a background job with SIGINT ignored, and the commands under test would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)


def pytest_addoption(parser):
    parser.addoption(
        "--chaos", action="store_true", help="also run the slow tests, and every fault with every algorithm"
    )
    parser.addoption(
        "--on-aws",
        action="store_true",
        help="run tests/on_aws, and nothing else, on a real stack with your credentials",
    )


@pytest.hookimpl(tryfirst=True)  # before -m selects by marker
def pytest_collection_modifyitems(config, items):
    for item in items:
        if item.path.parent.name in QUICK_FOLDERS and not item.get_closest_marker("lengthy"):
            item.add_marker(pytest.mark.quick)
    if config.getoption("--on-aws"):  # no other test may see real credentials
        items[:] = [item for item in items if item.path.is_relative_to(servers.ROOT / "tests/on_aws")]
    elif not config.getoption("--chaos"):
        items[:] = [item for item in items if not item.get_closest_marker("slow")]


@pytest.fixture(scope="session", autouse=True)
def no_real_aws(pytestconfig):
    if pytestconfig.getoption("--on-aws"):
        return
    os.environ["XDG_CACHE_HOME"] = str(servers.ROOT / ".tools/cache")
    for name in [name for name in os.environ if name.startswith(("AWS_", "LAMBDAML_"))]:
        del os.environ[name]
    # A service that no fixture has pointed elsewhere meets a closed loopback port.
    os.environ.update(servers.AWS_KEYS, AWS_ENDPOINT_URL=f"http://127.0.0.1:{servers.free_port()}")


@pytest.fixture(autouse=True)
def in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def quick_start(monkeypatch, tmp_path):
    """For rehearsals."""
    (tmp_path / "prices.json").write_text(json.dumps({"lambda.start_seconds": 0.1}))
    monkeypatch.setenv("LAMBDAML_PRICES", str(tmp_path / "prices.json"))


@pytest.fixture
def isolation():
    if subprocess.run(["unshare", "--user", "--map-root-user", "--mount", "true"], check=False).returncode:
        pytest.skip("this machine allows no user namespaces")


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
def thrift_server():
    with servers.thrift_server() as server:
        yield server


@pytest.fixture(scope="session")
def ministack(no_real_aws, tmp_path_factory):
    with servers.ministack_server(tmp_path_factory.mktemp("ministack")) as server:
        os.environ["AWS_ENDPOINT_URL_DYNAMODB"] = os.environ["AWS_ENDPOINT_URL_SECRETS_MANAGER"] = server.endpoint
        yield server


@pytest.fixture
def aws(ministack, monkeypatch):
    """Sends every service to ministack."""
    for name in [name for name in os.environ if name.startswith("AWS_ENDPOINT_URL")]:
        monkeypatch.setenv(name, ministack.endpoint)


@pytest.fixture
def make_table(ministack):
    names = []

    def make(name):
        boto3.client("dynamodb").create_table(
            TableName=name,
            BillingMode="PAY_PER_REQUEST",
            AttributeDefinitions=[{"AttributeName": "key", "AttributeType": "S"}],
            KeySchema=[{"AttributeName": "key", "KeyType": "HASH"}],
        )
        names.append(name)
        return name

    client = boto3.client("dynamodb")  # now, since a test may change the endpoint
    yield make
    for name in names:
        client.delete_table(TableName=name)


@pytest.fixture
def table(make_table):
    return make_table(f"table-{secrets.token_hex(6)}")


def build_zips(tmp_path_factory, folder_name, runtime):
    """A folder with code.zip and code-user.zip, and with each unpacked under its stem, as Lambda would."""
    base = tmp_path_factory.getbasetemp()
    folder = (base.parent if "PYTEST_XDIST_WORKER" in os.environ else base) / folder_name
    included = ["examples/custom_handler.py", "tests/support/probe.py", "tests/support/injected/faults.py"]
    words = [word for path in included for word in ("--include", servers.ROOT / path)]
    with folder.with_suffix(".lock").open("w") as lock:  # building takes minutes, so pytest's processes share one build
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not folder.exists():
            draft = tmp_path_factory.mktemp("zips")
            cli("package", *runtime, *words, "--out", draft / "code.zip")
            for stem in ("code", "code-user"):
                shutil.unpack_archive(draft / f"{stem}.zip", draft / stem)
            draft.rename(folder)
    return folder


@pytest.fixture(scope="session")
def zips(tmp_path_factory):
    """For the Python that runs the tests."""
    return build_zips(tmp_path_factory, "task", local_lambda.THIS_RUNTIME)


@pytest.fixture(scope="session")
def default_runtime(tmp_path_factory):
    """Settings of ``make_lambda`` for the default Python, whose zip has LightGBM."""
    if not (local_lambda.DEFAULT_PYTHON / "runtime").exists():
        pytest.skip("scripts/install-servers.sh could not get that Python")
    folder = build_zips(tmp_path_factory, "default-task", local_lambda.THIS_ARCHITECTURE)
    return {"code": {stem: folder / stem for stem in ("code", "code-user")}, "python": local_lambda.DEFAULT_PYTHON}


@pytest.fixture
def make_lambda(request, make_bucket, tmp_path, monkeypatch):
    """Starts a local Lambda with the template's functions and a new bucket. It runs the zips, or the image's code."""
    with ExitStack() as stack:

        def make(parameters=None, image=False, code=None, **settings):
            parameters = (parameters or {}) | ({"ImageUri": "image"} if image else {})
            keys = {"CodeKey": "code", "UserCodeKey": "code-user"}
            template = Template(keys | {"CodeVersion": code_version()} | parameters, make_bucket())
            if image:
                write_context(Runtime(), Additions(), tmp_path / "image")
                code = {"image": tmp_path / "image/task"}
            elif code is None:
                code = {key: request.getfixturevalue("zips") / key for key in keys.values()}
            service = stack.enter_context(local_lambda.LocalLambda(template, code, tmp_path, **settings))
            monkeypatch.setenv("AWS_ENDPOINT_URL_LAMBDA", service.endpoint)
            return service

        yield make


@pytest.fixture
def make_stack(make_lambda, tmp_path, monkeypatch):
    """A local Lambda that `doctor` takes for a whole stack. Measurements go to the test's own folder."""

    def make(parameters=None, **settings):
        service = make_lambda(parameters, **settings)  # first, since it builds the zips with the shared cache
        for name in ("STS", "CLOUDFORMATION"):
            monkeypatch.setenv(f"AWS_ENDPOINT_URL_{name}", service.endpoint)
        monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
        return service

    return make


@pytest.fixture
def channel_url(request, tmp_path):
    """Makes an empty channel of a kind."""

    def make(kind):
        if kind == "folder":
            return str(tmp_path / "channel")
        if kind == "s3":
            return f"s3://{request.getfixturevalue('bucket')}/channel"
        if kind == "dynamodb":
            return f"dynamodb://{request.getfixturevalue('table')}"
        return f"{kind}://127.0.0.1:{request.getfixturevalue(f'{kind}_server').port}"

    return make


@pytest.fixture(params=CHANNELS)
def channel(request, channel_url):
    return channel_url(request.param)


@pytest.fixture
def algorithm():
    return "grad-avg"


@pytest.fixture
def job(tmp_path, algorithm):
    with closing(Job(tmp_path / "job", algorithm)) as made:
        yield made
