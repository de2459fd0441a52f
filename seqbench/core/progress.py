"""Progress bars: on standard error, and silent off a terminal."""

import sys
import threading
from typing import Any

from tqdm import tqdm

tqdm.set_lock(threading.RLock())  # tqdm's default is a semaphore, which a killed worker would leave behind.


def progress(total: int, description: str, unit: str, *, show: bool = True, **options: Any) -> Any:
    disable = None if show else True  # None leaves it to tqdm, which looks for a terminal.
    return tqdm(total=total, desc=description, unit=unit, file=sys.stderr, disable=disable, leave=False, **options)
