"""Reading a user's .npy file without unpickling anything."""

from pathlib import Path

import numpy as np

from seqbench.core.errors import BadInput
from seqbench_generators.rng import Array


def read_array(path: Path) -> Array:
    """The file's real numbers, memory-mapped."""
    try:
        with path.open("rb") as file:
            magic = file.read(6)
        if magic != b"\x93NUMPY":
            kind = "is a zip archive, as from np.savez or torch.save" if magic[:2] == b"PK" else "is not a .npy file"
            raise BadInput(f"{path} {kind}: write one array with np.save")
        array: Array = np.lib.format.open_memmap(path, mode="r")
    except OSError as error:
        raise BadInput(f"cannot read {path}: {error.strerror}") from None
    except BadInput:
        raise
    except (ValueError, EOFError, OverflowError) as error:
        cause = (
            "holds Python objects, which are never loaded"
            if "objects" in str(error)
            else f"is cut short or damaged ({error})"
        )
        raise BadInput(f"{path} {cause}: write an array of numbers with np.save") from None
    if array.dtype.kind not in "biuf":
        raise BadInput(f"{path} holds {array.dtype} and must hold real numbers: convert it, as with .astype('float32')")
    return array
