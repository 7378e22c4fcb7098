"""Writing measured tables and plots into the docs."""

import os
import platform
import re
import time
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple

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


class Comparison(NamedTuple):
    """``least_ratio`` is the target for the peer's time over ours."""

    work: str
    ours: float
    peer: str
    theirs: float
    least_ratio: float


def duration(seconds: float) -> str:
    return f"{seconds:.3g} s" if seconds >= 1 else f"{1000 * seconds:.3g} ms"


def publish_comparisons(section: str, comparisons: Iterable[Comparison]) -> None:
    rows = [
        (
            work,
            duration(ours),
            peer,
            duration(theirs),
            f"{theirs / ours:.2f}",
            f"{least:.2f}",
            "yes" if theirs / ours >= least else "**no**",
        )
        for work, ours, peer, theirs, least in comparisons
    ]
    publish(section, table(("work", "LambdaML", "beside", "its time", "speed ratio", "target", "met"), rows))


def medians(repeats: int, *timers: Callable[[], float]) -> list[float]:
    """Interleaved, so that the machine's moods fall on all alike."""
    return [median(times) for times in zip(*([timer() for timer in timers] for _ in range(repeats)), strict=True)]


def stopwatch(work: Callable[[], object]) -> Callable[[], float]:
    def timer() -> float:
        started = time.perf_counter()
        work()
        return time.perf_counter() - started

    return timer
