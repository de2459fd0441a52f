"""What a run ran on. It is recorded and is no part of the run's id, but a change makes a speed out of date."""

import platform
from contextlib import suppress
from functools import cache
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path

import seqbench_baselines
from seqbench.core.sources import read_source, text_hash


@cache
def versions() -> dict[str, str]:
    """`kernels` is a hash of the source of the operators, mixers and backbones."""
    found = {"python": platform.python_version()}
    for name in ("seqbench", "torch", "numpy", "numba", "fla-core"):
        with suppress(PackageNotFoundError):
            found[name] = version(name)
    files = sorted(Path(seqbench_baselines.__file__).parent.rglob("*.py"))
    return found | {"kernels": text_hash(map(read_source, files))[:12]}
