"""The project as users get it: installed outside the checkout, and through its examples."""

import json
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import numpy as np
import pytest

from tests.support import data
from tests.support.servers import ROOT


def run(*words, **settings):
    done = subprocess.run([str(word) for word in words], capture_output=True, text=True, **settings)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def from_wheel(folder):
    run(sys.executable, "-m", "build", "--outdir", folder, ROOT)  # by way of the sdist
    return next(folder.glob("*.whl"))


def from_git(folder):
    for name in run("git", "ls-files", "--cached", "--others", "--exclude-standard", cwd=ROOT).splitlines():
        if (ROOT / name).exists():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, folder / name)
    for words in ("init", "add .", "-c user.name=test -c user.email=test@example.invalid commit -m test"):
        run("git", *words.split(), cwd=folder)
    return f"git+file://{folder}"


@pytest.mark.parametrize("source", [from_wheel, from_git])
def test_an_installed_copy_trains(source, tmp_path):
    run(sys.executable, "-m", "venv", "--without-pip", "venv")
    run(sys.executable, "-m", "pip", "--python", "venv/bin/python", "install", "--no-deps", source(tmp_path / "source"))
    (packages,) = Path("venv").resolve().glob("lib/*/site-packages")
    assert [path.name for path in packages.iterdir() if path.suffix != ".dist-info"] == ["lambdaml"]
    # The dependencies come from this environment. A path in a .pth file brings no editable install with it.
    (packages / "dependencies.pth").write_text(sysconfig.get_path("purelib"))
    assert run("venv/bin/python", "-c", "import lambdaml; print(lambdaml.__file__)").startswith(str(packages))
    X, y = data.classification()
    result = json.loads(run("venv/bin/lambdaml", "train", data.write_libsvm("data", X, y), "--workers", 2, "--json"))
    assert result["objective"] == pytest.approx(data.optimum("logistic", X, y))


def test_the_quick_start():
    assert float(run(sys.executable, ROOT / "examples/quickstart.py").split()[-1]) > 0.94


def test_the_custom_handler():
    lines = run(sys.executable, ROOT / "examples/custom_handler.py").splitlines()
    assert lines == lines[:1] * 4
    np.testing.assert_allclose(json.loads(lines[0].replace("'", '"'))["weights"], [2, -1, 0.5], atol=1e-3)
