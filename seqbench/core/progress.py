"""Progress bars: on standard error, and silent off a terminal."""

import sys
import threading
from typing import Any

from tqdm import tqdm

RUNS_LOG = "seqbench.runs"
"""The logger that names each finished run where no bar is shown."""


class Bar(tqdm):  # type: ignore[misc]
    """With a lock of its own. tqdm's is a semaphore, which a killed worker would leave behind."""


Bar.set_lock(threading.RLock())


def progress(total: int, description: str, unit: str, *, show: bool = True, **options: Any) -> Any:
    disable = None if show else True  # None leaves it to tqdm, which looks for a terminal.
    return Bar(total=total, desc=description, unit=unit, file=sys.stderr, disable=disable, leave=False, **options)
