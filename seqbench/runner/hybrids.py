"""A hybrid is compared with each of its recurrences alone, which are run too unless the board has them."""

import logging
from pathlib import Path

from seqbench.core.files import write_json
from seqbench.core.names import fold
from seqbench.core.settings import Settings, flatten, section
from seqbench.records.shipped import baseline_name, shipped_entries
from seqbench.records.spec import Part
from seqbench.records.verdict import Finished
from seqbench.runner.machines import Machines
from seqbench.runner.protocol import Trial, plan_suite, run_suite
from seqbench.runner.suites import Suite, full_suite
from seqbench_baselines.config import BackboneConfig

_NO_RECURRENCES = ("attention", "local-attention", "none")

log = logging.getLogger("seqbench")


def _own_options(part: Part, options: Settings) -> Settings:
    """What the hybrid's `options` come to for this mixer."""
    keys = [key.rpartition(".") for key in section(options, "model")]
    named = {fold(name) for owner, _, name in keys if fold(owner) in ("", fold(part.name))}
    return {key: value for key, value in part.options.items() if fold(key) in named}


def run_with_parts(suite: Suite, trials: list[Trial], options: Settings, out: Path, machines: Machines) -> Finished:
    """`run_suite`, whose verdict then also holds those of a hybrid's recurrences."""
    verdict, results, path = finished = run_suite(suite, trials, options, out, machines)
    model = trials[0].base.model
    parts = {(part.name, part.location): part for part in model.parts}
    if len(parts) == 1 or not suite.has_ladders or suite.superseded_by or len(model.parts) > BackboneConfig().layers:
        return finished
    for part in (part for part in parts.values() if part.location or part.name not in _NO_RECURRENCES):
        own = _own_options(part, options)
        name = None if part.location else baseline_name([part.name], own)
        if name and name in shipped_entries(full_suite(suite.name)):
            verdict.alone.append(name)
            continue
        log.info("%s runs alone too, for the hybrid to be compared with", part.name)
        settings = flatten({"model": own, "train": section(options, "train")})
        own_trials = plan_suite(suite, [part.model_copy(update={"options": {}})], settings, machines)
        alone = run_suite(suite, own_trials, settings, out, machines)
        if alone.verdict.left_out == verdict.left_out:
            verdict.alone.append(alone.verdict)
        results |= alone.results
    write_json(path, verdict.stored())
    return finished
