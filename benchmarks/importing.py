"""The time and the peak memory of `seqbench import`, at one size and at ten times that."""

import io
import json
import tempfile
import time
from contextlib import redirect_stdout, suppress
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from benchmarks.timing import in_new_process, peak_gb, show
from seqbench.cli import main

RNG = np.random.default_rng(0)


def lines(path, count, make, header=""):
    with path.open("w") as file:
        file.write(header)
        file.writelines(make(row) for _ in range(count // 1000) for row in RNG.integers(0, 100, (1000, 32)).tolist())


def sounds(path, count):
    """As Parquet, in one row group, which is pyarrow's default. As Arrow, in batches of 1,000, as `datasets` saves."""
    samples = pa.array(RNG.random(count * 16_000, np.float32))
    table = pa.table({"inputs": pa.FixedSizeListArray.from_arrays(samples, 16_000), "y": np.arange(count) % 9})
    if path.suffix == ".parquet":
        pq.write_table(table, path)
    else:
        with pa.ipc.new_stream(str(path), table.schema) as writer:
            writer.write_table(table, 1000)


def array(path, count):
    lines(path, count, lambda r: "," + json.dumps({"x": r, "y": r[0]}), '[{"x": [1, 2], "y": 0}')
    with path.open("a") as file:
        file.write("]")


def long_lines(path, count):
    row = " ".join(map(str, RNG.random(16_000).round(5)))
    with path.open("w") as file:
        file.write("x,y\n")
        file.writelines(f"{k}.5 {row},{k % 9}\n" for k in range(count))


SOURCES = {
    "a.csv": (
        "rows of 32 tokens",
        50_000,
        lambda p, n: lines(p, n, lambda r: f"{' '.join(map(str, r))},{r[0]}\n", "x,y\n"),
    ),
    "a.jsonl": (
        "rows of 32 tokens",
        50_000,
        lambda p, n: lines(p, n, lambda r: json.dumps({"x": r, "y": r[::-1]}) + "\n"),
    ),
    "a.json": ("rows of 32 tokens", 50_000, array),
    "long.csv": ("rows of 16,000 numbers", 1000, long_lines),
    "a.parquet": ("rows of 16,000 numbers", 2500, sounds),
    "a.arrow": ("rows of 16,000 numbers", 2500, sounds),
    "a.txt": ("lines of text", 400_000, lambda p, n: lines(p, n, lambda r: f"{r}\n")),
}


def run_import(path):
    out = path.with_name("out")
    started = time.perf_counter()
    with redirect_stdout(io.StringIO()), suppress(SystemExit):
        main(["import", str(path), "--out", str(out)])
    assert (out / "manifest.json").exists()
    return time.perf_counter() - started, peak_gb()


def measure(name, count):
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, name)
        SOURCES[name][2](path, count)
        return path.stat().st_size, *in_new_process(run_import, path)


def row(name):
    what, count, _ = SOURCES[name]
    (_, small, small_peak), (size, large, peak) = measure(name, count), measure(name, 10 * count)
    source = [name.partition(".")[2], f"{10 * count:,} {what}", round(size / 1e6)]
    return [*source, large, large / small / 10, peak, small_peak]


if __name__ == "__main__":
    show(
        "Import",
        ["Format", "Source", "MB", "Seconds", "Cost of a row, over that at a tenth", "Peak GB", "at a tenth"],
        map(row, SOURCES),
    )
