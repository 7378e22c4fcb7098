"""What a release stored must open in every later one. The fixtures are never regenerated."""

import json
from pathlib import Path

import pytest

import lambdaml
from lambdaml.algorithms import ASYNCHRONOUS
from lambdaml.jobs.record import Record
from lambdaml.stores import open_durable
from tests.support.gang import cli, cli_json

FIXTURES = Path(__file__).parent / "fixtures"
JOBS = [
    (folder.name, name, expected)
    for folder in sorted(FIXTURES.iterdir())
    for name, expected in json.loads((folder / "expected.json").read_text()).items()
]


@pytest.fixture(scope="module", autouse=True)
def buckets(s3):
    """Each fixture is the content of a bucket of its own name."""
    for folder in FIXTURES.iterdir():
        s3.create_bucket(Bucket=folder.name)
        for path in filter(Path.is_file, folder.rglob("*")):
            s3.put_object(Bucket=folder.name, Key=str(path.relative_to(folder)), Body=path.read_bytes())


@pytest.mark.parametrize(("bucket_name", "name", "expected"), JOBS, ids=[f"{job[0]}-{job[1]}" for job in JOBS])
def test_an_old_record_model_and_checkpoint_open(bucket_name, name, expected):
    store = "--store", f"s3://{bucket_name}"
    old = cli_json("status", name, *store)
    assert (old["state"], old["objective"], old["rounds"]) == ("succeeded", expected["objective"], expected["rounds"])
    assert lambdaml.load(old["model"]).predict_proba([[0.1, 2]])[0] == pytest.approx(expected["probabilities"])

    record = Record.open(open_durable(store[1]), name)
    assert sorted(record.heartbeats(1, range(2))) == [0, 1]
    kept = {key: getattr(record.spec.options, key) for key in ("algorithm", "workers", "batch_size", "momentum")}
    limit = "epochs" if record.spec.options.epochs else "max_rounds"
    resumed = cli_json("resume", name, *store, f"--{limit.replace('_', '-')}", 5, "--channel", "channel")
    assert "Going on from checkpoint 1-" in cli("logs", name, *store).stdout
    if name in ASYNCHRONOUS:  # whose updates come in any order
        assert (resumed["state"], resumed["generations"], resumed["epochs"] >= 5) == ("succeeded", 2, True)
        return
    fresh = lambdaml.train(record.spec.options.data, **kept, **{limit: 5})
    assert resumed["objective"] == pytest.approx(fresh.objective, rel=1e-9)


@pytest.mark.parametrize("document", ["job.json", "2.json", "manifest.json"])
def test_a_newer_format_is_refused_by_name(job, document):
    job.run()
    (path,) = job.store.rglob(document)
    path.write_text(json.dumps(json.loads(path.read_text()) | {"format": 99}))
    reason = job.do("resume", epochs=9, status=2)["reason"]
    assert f"{path} has format version 99" in reason
    assert "Upgrade LambdaML" in reason
