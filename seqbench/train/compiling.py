"""Making sure that torch.compile compiles. It keeps a few variants of each function for the whole process, and runs any
further one eagerly.
"""

import logging
from collections.abc import Iterator
from contextlib import contextmanager

import torch

_VARIANTS = 64  # Of one function in a run: for each mixer of a hybrid, in training and evaluation, at each length.


@contextmanager
def own_cache() -> Iterator[None]:
    """Around a run, so that a worker's earlier runs do not use up its variants."""
    torch.compiler.reset()
    torch._dynamo.utils.counters.clear()
    with torch._dynamo.config.patch(recompile_limit=_VARIANTS):
        yield


def compiled_path() -> str:
    """The entry for `paths` in result.json, which says whether a part of the model has run eagerly."""
    if not any("recompile_limit" in reason for reason in torch._dynamo.utils.counters["unimplemented"]):
        return "torch.compile"
    logging.getLogger("seqbench").warning("warning: a part of the model ran eagerly, as it kept needing new code")
    return "torch.compile, partly eager"
