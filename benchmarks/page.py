"""Writing measured tables and plots into the docs."""

import os
import platform
import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

DOCS = Path(__file__).parents[1] / "docs"


def machine() -> str:
    info = Path("/proc/cpuinfo")
    found = re.search(r"model name\s*: (.*)", info.read_text() if info.exists() else "")
    processor = found[1].strip() if found else platform.machine()
    return f"{os.cpu_count()} cores of {processor}, Python {platform.python_version()}, NumPy {np.__version__}"


def table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join(f"| {' | '.join(map(str, line))} |" for line in lines)


def publish(section: str, text: str, page: str = "benchmarks.md") -> None:
    """Replace what stands between the page's two markers of that name."""
    print(f"{section}\n{text}\n", flush=True)
    path, opening, closing = DOCS / page, f"<!-- {section} -->", f"<!-- /{section} -->"
    before, _, rest = path.read_text().partition(opening)
    if closing not in rest:
        raise SystemExit(f"{path} has no place for {section}. Add {opening} and {closing}.")
    path.write_text(f"{before}{opening}\n{text}\n{rest[rest.index(closing) :]}")


def figure(**settings: Any) -> tuple[Any, Any]:
    import matplotlib

    matplotlib.use("agg")
    from matplotlib import pyplot

    pyplot.rcParams.update({"axes.spines.top": False, "axes.spines.right": False, "font.size": 9})
    return pyplot.subplots(layout="constrained", **settings)


def save(plot: Any, name: str) -> None:
    (DOCS / "images").mkdir(exist_ok=True)
    plot.savefig(DOCS / "images" / name, dpi=110)
