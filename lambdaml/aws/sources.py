"""Our own files, taken from this installed copy."""

import hashlib
from functools import cache
from pathlib import Path

from lambdaml._version import __version__

_PACKAGE = Path(__file__).parents[1]


def bundled(name: str) -> Path:
    """``handlers`` or ``deploy``: inside the package when it came from a wheel, else beside it in the checkout."""
    inside = _PACKAGE / "_bundled" / name
    return inside if inside.is_dir() else _PACKAGE.parent / name


def own_code() -> dict[str, Path]:
    """Each file's name in the zip, and where it is."""
    return {
        f"{root.name}/{path.relative_to(root).as_posix()}": path
        for root in (_PACKAGE, bundled("handlers"))
        for path in sorted(root.rglob("*.py"))
        if "_bundled" not in path.relative_to(root).parts
    }


@cache
def code_version() -> str:
    digest = hashlib.sha256()
    for name, path in sorted(own_code().items()):
        digest.update(name.encode() + path.read_bytes().replace(b"\r\n", b"\n"))
    return f"{__version__}+{digest.hexdigest()[:12]}"
