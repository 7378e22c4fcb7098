"""Time and memory from 100 MB to 1 GB, and with five million features."""

import shutil
import tempfile
from pathlib import Path

from benchmarks.common import as_csv, timed_train, write_dense_libsvm, write_sparse_libsvm
from benchmarks.page import publish, table

ROWS_IN_100_MB = 300_000


def measure(name: str, path: Path, *options: object) -> list[str]:
    seconds, result = timed_train(path, "--workers", 2, *options)
    peak, megabytes = max(rank["peak_mb"] for rank in result["ranks"]), path.stat().st_size / 1e6
    return [name, f"{megabytes:,.0f}", f"{seconds:.1f}", f"{peak * 2**20 / 1e6:,.0f}"]


def repeated(seed: Path, times: int) -> Path:
    with (path := seed.with_name("joined")).open("wb") as joined:
        for _ in range(times):
            with seed.open("rb") as part:
                shutil.copyfileobj(part, joined)
    return path


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        csv = as_csv(libsvm := write_dense_libsvm(Path(folder, "seed.svm"), ROWS_IN_100_MB))
        rows = [measure("LIBSVM, 28 features", repeated(libsvm, times)) for times in (1, 3, 10)]
        rows += [measure("CSV, 28 features", repeated(csv, times)) for times in (1, 4, 13)]
        for count in (100_000, 400_000):
            wide = write_sparse_libsvm(Path(folder, "wide.svm"), count, 5_000_000, 50)
            rows.append(measure(f"5M features, {count * 50 / 1e6:.0f}M non-zeros", wide))
    publish("scaling", table(("data", "file, MB", "seconds", "a worker's peak, MB"), rows))


if __name__ == "__main__":
    main()
