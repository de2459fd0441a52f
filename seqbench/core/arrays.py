"""Reading a user's .npy file without unpickling anything."""

from pathlib import Path
from zipfile import is_zipfile

import numpy as np

from seqbench.core.errors import BadInput
from seqbench_generators.rng import Array


def read_array(path: Path) -> Array:
    """The file's real numbers, memory-mapped."""
    try:
        array: Array = np.lib.format.open_memmap(path, mode="r")
    except OSError as error:
        raise BadInput(f"cannot read {path}: {error.strerror}") from None
    except (ValueError, EOFError, OverflowError) as error:
        cause = f"is not a .npy file, or is cut short or damaged ({error})"
        if is_zipfile(path):
            cause = "is a zip archive, as from np.savez or torch.save"
        elif "objects" in str(error):
            cause = "holds Python objects, which are never loaded"
        raise BadInput(f"{path} {cause}: write one array of numbers with np.save") from None
    if array.dtype.kind not in "biuf":
        raise BadInput(f"{path} holds {array.dtype} and must hold real numbers: convert it, as with .astype('float32')")
    return array
