"""The zip that Lambda runs. The same inputs give the same bytes."""

import hashlib
import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
import zipfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from lambdaml.aws import wheels
from lambdaml.aws.runtime import Runtime
from lambdaml.aws.sources import own_code
from lambdaml.errors import InputError

MOST_UNPACKED_BYTES = 250 * 10**6

_LAYOUT = 2  # part of the cache's key
# Scripts and installation records name this machine's paths; tests and stubs only take room.
# NumPy 2.2 imports one file from among its tests.
_LEFT_OUT = re.compile(
    r"bin/|(numpy|scipy)/(.*/)?tests/(?!_natype)|.*\.pyi$|.*\.dist-info/(RECORD|REQUESTED|direct_url\.json)$"
)


@dataclass(frozen=True)
class Additions:
    """The user's own part of the zip."""

    include: Sequence[str] = ()
    requirements: str | None = None
    handler: str | None = None


class Package(NamedTuple):
    path: str
    sha256: str
    bytes: int
    unpacked_bytes: int
    compiled: bool


def build(runtime: Runtime, additions: Additions, out: Path, say: Callable[[str], None]) -> Package:
    try:
        return _build(runtime, additions, out, say)
    except OSError as error:
        raise InputError(f"Cannot build {out}: {error}. Check the path, its permissions and the free space.") from None


def _build(runtime: Runtime, additions: Additions, out: Path, say: Callable[[str], None]) -> Package:
    included = find_included(additions.include, out)
    interpreter = _find_interpreter(runtime.python)
    dependencies = _dependencies(runtime, additions.requirements, interpreter, say)
    with tempfile.TemporaryDirectory(dir=out.parent) as folder:
        draft, tree = Path(folder, "draft.zip"), Path(folder, "tree")
        shutil.copyfile(dependencies, draft)
        with zipfile.ZipFile(draft, "a") as archive:
            taken = {re.split(r"[/.]", name)[0] for name in (*archive.namelist(), *own_code())}
            if clashes := sorted({re.split(r"[/.]", name)[0] for name in included} & taken):
                raise InputError(f"--include: the zip already has something named {clashes[0]!r}. Rename yours.")
            for name, path in (own_code() | included).items():
                (tree / name).parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(path, tree / name)
            _add_tree(archive, tree, interpreter)
            _check_handler(archive, additions.handler)
            unpacked = _check_size(archive)
        with draft.open("rb") as file:
            digest = hashlib.file_digest(file, "sha256").hexdigest()
        os.replace(draft, out)
    return Package(str(out), digest, out.stat().st_size, unpacked, interpreter is not None)


def find_included(paths: Sequence[str], out: Path) -> dict[str, Path]:
    """Each path lands at the zip's top, under its own name. Hidden files, which may hold secrets, stay out."""
    found: dict[str, Path] = {}
    for given in filter(None, paths):
        root = Path(os.path.abspath(os.path.expanduser(given)))
        if not root.exists():
            raise InputError(f"--include {given}: there is no such file or folder. Check the path.")
        for path in [root] if root.is_file() else sorted(root.rglob("*")):
            hidden = any(part.startswith(".") or part == "__pycache__" for part in path.relative_to(root).parts)
            name = path.relative_to(root.parent).as_posix()
            if path.is_file() and not hidden and path != out.absolute() and found.setdefault(name, path) != path:
                raise InputError(f"--include: two files would be {name} in the zip. Rename one.")
    return found


def _find_interpreter(version: str) -> str | None:
    """Byte code is specific to a Python version. Lambda cannot cache it, so without it every start compiles."""
    if version == f"{sys.version_info.major}.{sys.version_info.minor}":
        return sys.executable
    found = shutil.which(f"python{version}")
    works = found and subprocess.run([found, "-c", ""], capture_output=True, timeout=60, check=False).returncode == 0
    return found if works else None


def _dependencies(
    runtime: Runtime, requirements: str | None, interpreter: str | None, say: Callable[[str], None]
) -> Path:
    """A zip of everything but our code and the user's, from the cache where it has been built before."""
    extra = wheels.read_user_requirements(Path(requirements), runtime) if requirements else []
    if any(re.match(r"torch(?![\w.-])", line, re.IGNORECASE) for line in extra):
        raise InputError(f"{requirements} asks for torch, which does not fit in a zip. Use `lambdaml deploy --image`.")
    pins = wheels.installed_versions(runtime)
    local_wheels = [hashlib.sha256(Path(line).read_bytes()).hexdigest() for line in extra if os.path.isfile(line)]
    key = json.dumps([_LAYOUT, runtime, pins, extra, local_wheels, interpreter is not None])
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "lambdaml")
    cached = (
        cache / f"python{runtime.python}-{runtime.architecture}-{hashlib.sha256(key.encode()).hexdigest()[:16]}.zip"
    )
    if not zipfile.is_zipfile(cached):
        say(f"Gathering wheels for Python {runtime.python} on {runtime.architecture}.")
        cache.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=cache) as folder:
            draft, tree = Path(folder, "draft.zip"), Path(folder, "tree")
            wheels.install(runtime, extra, pins, tree)
            if (tree / "torch").exists():
                raise InputError("A requirement needs torch, which does not fit in a zip. Use --image.")
            for path in list(tree.rglob("*")):
                if path.is_file() and _LEFT_OUT.match(path.relative_to(tree).as_posix()):
                    path.unlink()
            with zipfile.ZipFile(draft, "w") as archive:
                _add_tree(archive, tree, interpreter)
            os.replace(draft, cached)
    return cached


def _add_tree(archive: zipfile.ZipFile, tree: Path, interpreter: str | None) -> None:
    if interpreter:
        # Unchecked hashes: the zip's dates are fixed. A file that does not compile fails only if it is imported.
        options = ["-qq", "--invalidation-mode", "unchecked-hash", "-s", str(tree), "-p", "/var/task", str(tree)]
        environment = {name: value for name, value in os.environ.items() if not name.startswith("PYTHON")}
        command = [interpreter, "-P", "-m", "compileall", *options]
        subprocess.run(
            command, env=environment | {"PYTHONHASHSEED": "0"}, capture_output=True, timeout=900, check=False
        )
    for name in sorted(path.relative_to(tree).as_posix() for path in tree.rglob("*") if path.is_file()):
        entry = zipfile.ZipInfo(name, (1980, 1, 1, 0, 0, 0))
        entry.create_system, entry.external_attr = 3, 0o100755 << 16  # Lambda's user must be able to read it
        archive.writestr(entry, (tree / name).read_bytes(), zipfile.ZIP_DEFLATED, 4)


def _check_handler(archive: zipfile.ZipFile, handler: str | None) -> None:
    if not handler:
        return
    module, _, function = handler.rpartition(".")
    if not module or not all(part.isidentifier() for part in handler.split(".")):
        raise InputError(f"--handler must be MODULE.FUNCTION, not {handler!r}.")
    names = {f"{module.replace('.', '/')}{ending}" for ending in (".py", "/__init__.py")} & set(archive.namelist())
    if not names:
        raise InputError(
            f"The handler {handler} needs the module {module}, which is not in the zip. Add it with --include, "
            "or remove the handler with --handler ''."
        )
    if not re.search(rf"\b{function}\b|import \*", archive.read(names.pop()).decode(errors="replace")):
        raise InputError(f"--handler {handler}: the module {module} has nothing named {function}. Check the name.")


def _check_size(archive: zipfile.ZipFile) -> int:
    sizes: dict[str, int] = {}
    for entry in archive.infolist():
        top = entry.filename.partition("/")[0]
        sizes[top] = sizes.get(top, 0) + entry.file_size
    if (total := sum(sizes.values())) > MOST_UNPACKED_BYTES:
        largest = ", ".join(
            f"{top} {sizes[top] / 1e6:.0f} MB" for top in sorted(sizes, key=lambda top: -sizes[top])[:4]
        )
        raise InputError(
            f"The zip would unpack to {total / 1e6:.0f} MB, and Lambda takes 250 ({largest}). Leave something out, "
            "or deploy an image with --image."
        )
    return total
