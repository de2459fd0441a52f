"""For maintainers: `python -m seqbench.leaderboard.retime [SUITE...]` times the shipped entries anew, in one run.

The weights are untrained, which does not change a step's time. No entry's file is executed.
"""

import sys
from pathlib import Path

import torch

from seqbench.core.files import write_json
from seqbench.core.limits import keep_freed_memory
from seqbench.core.progress import progress
from seqbench.core.settings import flatten
from seqbench.records.entry import TASKS, Speed
from seqbench.records.shipped import shipped_entries
from seqbench.records.spec import RunSpec
from seqbench.runner.machines import Machines
from seqbench.runner.protocol import plan_suite
from seqbench.runner.suites import load_suite, suite_names
from seqbench.train.checkpoint import new_model
from seqbench.train.conditions import conditions
from seqbench.train.course import Course
from seqbench.train.speed import measure_throughput

_CPU, _TRIES = torch.device("cpu"), 5


def _speed(spec: RunSpec) -> Speed:
    with conditions(spec, _CPU):
        course = Course(spec, _CPU)
        for _ in range(_TRIES):
            if (timed := measure_throughput(course.main, course.learner(new_model(spec)), (), 0.0)).alone:
                return Speed.of(timed)
    raise SystemExit("error: other work is running on this machine, so nothing was changed")


def retime(names: list[str]) -> None:
    """Task by task, so that a drift in the machine's speed falls on all entries alike."""
    work = []
    for suite in map(load_suite, names):
        for entry in shipped_entries(suite.name).values():
            options = flatten({"model": entry.submission.model.options})
            trials = plan_suite(suite, entry.model_name(Path()), options, Machines("cpu"))
            work += [(trial.base, trial.entry.key, entry) for trial in trials]
    speeds: dict[str, Speed] = {}
    with progress(len(work), "timing", "task") as bar:
        for spec, *_ in sorted(work, key=lambda each: each[1]):
            speeds[spec.id] = speeds.get(spec.id) or _speed(spec)
            bar.update()
    for spec, key, entry in work:
        record = entry.tasks[key].model_copy(update={"speed": speeds[spec.id]})
        write_json(entry.folder / TASKS / f"{key}.json", record.model_dump(mode="json", exclude_defaults=True))


if __name__ == "__main__":
    keep_freed_memory()
    retime(sys.argv[1:] or [name for name in suite_names() if not load_suite(name).superseded_by])
