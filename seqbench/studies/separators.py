"""How far a trained language model's ESS falls at a separator."""

from pathlib import Path

import numpy as np
import torch

from seqbench.core import devices
from seqbench.core.errors import BadInput
from seqbench.ess.measure import measure_ess
from seqbench.ess.reading import read_operators
from seqbench.ess.running import mixer_inputs
from seqbench.studies.corpus import SEPARATOR
from seqbench.train.stored import stored_model, stored_run
from seqbench_generators.rng import Array

TOLERANCE = 1e-2
FAR = 32
OFFSETS = (-FAR, -16, -8, -4, -2, -1, 0, 1, 2, 4, 8, 16, FAR)
_WINDOW, _MOST_SEPARATORS = 128, 48


def lone_separators(stream: Array) -> Array:
    """The places of those that are the only one within 1.5·FAR, and that have room for every window."""
    places = np.flatnonzero(stream == SEPARATOR)
    gaps = np.diff(places, prepend=0, append=len(stream))
    alone = np.minimum(gaps[:-1], gaps[1:]) >= 1.5 * FAR
    inside = np.minimum(places, len(stream) - places) >= FAR + _WINDOW // 2
    if not (alone & inside).any():
        raise BadInput(f"no two test passages in a row have {1.5 * FAR:.0f} words each: give more text")
    return places[alone & inside][:_MOST_SEPARATORS]


@torch.no_grad()
def ess_by_offset(run: Path) -> dict[int, float]:
    """Total tolerance-ESS carried into the token that is so far past a separator, on test text.

    That token is always the middle one of its window, so ESS has the same bound at every offset.
    """
    spec, _ = stored_run(run)
    model, source = stored_model(run, spec)
    stream = source("test", np.arange(spec.train.test_rows or 1))[1].ravel().astype(np.int64)
    places, totals = lone_separators(stream), dict.fromkeys(OFFSETS, 0.0)
    with devices.using(torch.device("cpu"), 1):
        for offset in OFFSETS:
            windows = stream[places[:, None] + offset + np.arange(_WINDOW) - _WINDOW // 2]
            for *_, mixer, x in mixer_inputs(model.eval(), torch.from_numpy(windows)):
                for op, channels in read_operators(mixer, x):
                    counts = measure_ess(op, TOLERANCE, positions=[_WINDOW // 2], budget=None).tolerance
                    totals[offset] += float(counts.mean()) * op.heads * channels
    return totals
