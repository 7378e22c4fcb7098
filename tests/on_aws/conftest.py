"""With --on-aws these tests use a real stack and your credentials. Without it, they use the local Lambda."""

import os
import secrets
import subprocess
import time

import pytest

from lambdaml.client.target import find_target
from tests.support.channels import keys_in
from tests.support.commands import cli, command

_REAL_STACK = os.environ.get("LAMBDAML_TEST_STACK") or "lambdaml"


@pytest.fixture
def is_real(pytestconfig):
    return pytestconfig.getoption("--on-aws")


@pytest.fixture
def stack(is_real, request, tmp_path, monkeypatch):
    """The stack's name."""
    if not is_real:
        request.getfixturevalue("make_stack")()
        return "lambdaml"
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))  # your saved measurements stay as they are
    return _REAL_STACK


@pytest.fixture
def table_channel(is_real, request):
    """Ask for it before ``stack``, whose local workers must know where the table is."""
    table = f"{_REAL_STACK}-messages" if is_real else request.getfixturevalue("make_table")("lambdaml-messages")
    return f"dynamodb://{table}"


@pytest.fixture
def on_stack(stack):
    return "--on", "lambda", "--stack", stack


@pytest.fixture
def name(stack, on_stack):
    """A new job's name. Afterwards the job is stopped and removed, however the test ended."""
    name, store = f"test-aws-{secrets.token_hex(4)}", find_target("lambda", stack).store
    yield name
    if f"jobs/{name}/job.json" in keys_in(f"{store}/jobs/{name}/"):
        subprocess.run(command("stop", name, *on_stack), capture_output=True, timeout=170)  # it may have ended
        time.sleep(3)  # workers write their last logs as they leave
        cli("clean", name, "--all", *on_stack)
    assert keys_in(f"{store}/jobs/{name}/") == keys_in(f"{store}/messages/{name}/") == []
