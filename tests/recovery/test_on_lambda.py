"""Recovery on the local Lambda: its retries, its duplicate events and its limits."""

import json

import boto3
import pytest

import lambdaml
from tests.support.channels import keys_in
from tests.support.commands import cli_json
from tests.support.jobs import EVERY_ROUND, WORKERS
from tests.support.script import kill
from tests.support.servers import wait_until


class OnLambda:
    """The job on the local Lambda, whose worker function reads the same script of faults."""

    def __init__(self, job, service):
        self.job, self.service = job, service
        service.functions["lambdaml-worker"]["Handler"] = "probe.faulty"
        service.environment["FAULTS"] = str(job.script.folder)

    def train(self, **options):
        return lambdaml.train(self.job.path, on="lambda", **self.job.settings | options)

    def status(self, name):
        return cli_json("status", name, "--on", "lambda")

    def download(self, url):
        bucket, key = url.removeprefix("s3://").split("/", 1)
        return boto3.client("s3").get_object(Bucket=bucket, Key=key)["Body"].read()

    def check_same(self, name):
        """Against an undisturbed run on the same function, since the zip may hold another NumPy."""
        result = wait_until(lambda: (r := self.status(name))["state"] not in ("running", "lost") and r, 150, "the end")
        assert result["state"] == "succeeded", result["reason"]
        assert self.job.script.all_fired()
        self.service.drain()
        assert keys_in(f"{self.service.store}/messages") == []
        self.job.script.set()
        self.service.copies = 1
        expected = self.train()
        assert self.download(result["model"]) == self.download(expected.model)
        return result


@pytest.fixture
def runtime(job, request):
    """Python 3.11's zip has no LightGBM."""
    return request.getfixturevalue("default_runtime") if job.settings.get("model") == "trees" else {}


def test_lambdas_retries_revive_a_detached_job_whose_ranks_all_died(job, make_lambda, runtime):
    remote = OnLambda(job, make_lambda(retry_seconds=5, **runtime))
    job.script.set({"do": "kill all", "at": "step 4", "rank": 1})
    name = remote.train(detach=True, worker_timeout=2, checkpoint_every=EVERY_ROUND).job
    wait_until(lambda: remote.status(name)["state"] == "lost")
    assert remote.check_same(name)["generations"] == 2


def test_every_event_is_delivered_twice_and_once_more_after_the_end(job, make_lambda, runtime):
    remote = OnLambda(job, service := make_lambda(**runtime))
    service.copies = 2
    job.script.set(kill("step 4", 1))
    result = remote.check_same(remote.train(worker_timeout=3, checkpoint_every=EVERY_ROUND).job)
    assert len(service.outcomes) >= 4 * WORKERS
    replayed = boto3.client("lambda").invoke(FunctionName="lambdaml-worker", Payload=service.calls[0].payload)
    assert json.loads(replayed["Payload"].read()) == result


@pytest.mark.slow
@pytest.mark.one_algorithm
@pytest.mark.parametrize("watched", [False, True], ids=["loops allowed, detached", "loops stopped, watched"])
def test_over_20_generations_on_lambda_with_a_concurrency_of_n_plus_2(job, make_lambda, watched):
    remote = OnLambda(job, service := make_lambda({"Timeout": 30}, concurrency=WORKERS + 2))
    if watched:
        service.functions["lambdaml-worker"]["RecursiveLoop"] = "Terminate"
    job.settings |= {"epochs": 3, "batch_size": 24}
    job.script.set(pace=0.3)
    result = remote.check_same(remote.train(lifetime=1.1, detach=not watched).job)
    assert result["generations"] > 20
    assert service.most_running <= WORKERS + 2
    assert watched or max(call.hops for call in service.calls) > 20


@pytest.mark.one_algorithm
@pytest.mark.slow
def test_without_self_invoke_the_watching_command_launches_each_generation(job, make_lambda):
    remote = OnLambda(job, service := make_lambda({"SelfInvoke": "false"}))
    job.script.set(pace=0.1)
    assert remote.check_same(remote.train(lifetime=3).job)["generations"] > 1
    assert {call.hops for call in service.calls} == {1}
