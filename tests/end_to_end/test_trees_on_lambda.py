"""Trees in the zip for the default runtime, on that runtime's Python."""

from pathlib import Path
from zipfile import ZipFile

import numpy as np
import pandas as pd
import pytest

import lambdaml
from lambdaml.aws.package import MOST_UNPACKED_BYTES
from tests.support.boosting import problem, stock


@pytest.mark.timeout(1200)
def test_the_default_zip_trains_trees_with_its_own_openmp(make_lambda, default_runtime):
    code, service = default_runtime["code"]["code"], make_lambda(**default_runtime)
    with ZipFile(code.with_suffix(".zip")) as archive:
        assert sum(each.file_size for each in archive.infolist()) < MOST_UNPACKED_BYTES - 15e6
    X, y = problem()
    pd.DataFrame(X, columns=list("abcdef")).assign(y=y).to_parquet("rows.parquet")
    for algorithm in ("leaf-refit", "data-parallel"):
        settings = {"label": "y", "task": "regression", "trees": 3, "param": {"num_leaves": 4}, "algorithm": algorithm}
        result = lambdaml.train("rows.parquet", model="trees", on="lambda", workers=2, **settings)
        expected = stock(X, y, {"num_leaves": 4}, 3).predict(X)
        np.testing.assert_allclose(lambdaml.load(result.model).predict(X), expected, rtol=1e-7)
    maps = "".join(Path(f"/proc/{box.process.pid}/maps").read_text() for box in service.sandboxes)
    libraries = {line.split()[-1] for line in maps.splitlines() if "gomp" in line or "lightgbm" in line}
    assert libraries == {f"{code}/lightgbm/lib/{name}" for name in ("lib_lightgbm.so", "libgomp.so.1")}


def test_the_runtime_without_lightgbm_is_refused_before_anything_is_invoked(make_lambda):
    service = make_lambda({"Python": "3.11"}, code={})
    with pytest.raises(lambdaml.InputError, match=r"no wheel for Lambda's Python 3\.11.*deploy --python 3\.13"):
        lambdaml.train(problem("two", 100), model="trees", on="lambda")
    assert service.calls == []
