"""Running a suite: choose the rate on validation with one seed, then repeat it with the others."""

import hashlib
from collections.abc import Iterator

from seqbench.core.errors import BadInput
from seqbench.core.files import locked, write_json
from seqbench.core.names import fold
from seqbench.core.settings import Settings, section
from seqbench.experiments.runner import Results, Where, carry_out
from seqbench.experiments.suites import Suite, SuiteTask
from seqbench.harness.run import preflight
from seqbench.models.resolve import Model, resolve
from seqbench.runs.spec import ModelSpec, RunSpec
from seqbench.runs.verdict import Verdict, best_rate, judge
from seqbench_baselines.config import BackboneConfig


class Trial:
    """One task of a suite, for one model."""

    def __init__(self, suite: Suite, entry: SuiteTask, model: Model, options: Settings, where: Where) -> None:
        settings = suite.settings(entry) | options
        self.entry, (self.first_seed, *self.other_seeds) = entry, suite.seeds
        self.base = resolve(model, entry.load(), settings, self.first_seed, where.training_device())
        self.grid = {rate: self.spec(rate, self.first_seed) for rate in suite.rates_of(entry)}
        self.ids = {rate: spec.id for rate, spec in self.grid.items()}

    def spec(self, rate: float, seed: int) -> RunSpec:
        return self.base.at_rate(rate).model_copy(update={"seed": seed})

    def chosen(self, results: Results) -> list[RunSpec]:
        """Every seed at the best rate, or nothing while the grid is unfinished."""
        if not all(key in results for key in self.ids.values()):
            return []
        rate = best_rate({rate: results[key].validation for rate, key in self.ids.items()})
        return [self.grid[rate], *(self.spec(rate, seed) for seed in self.other_seeds)]


def plan_suite(suite: Suite, model: Model, options: Settings, where: Where) -> list[Trial]:
    for key in options:
        head, _, name = key.partition(".")
        if head != "model" or fold(name) in map(fold, BackboneConfig.model_fields):
            raise BadInput(
                f"{key} is frozen in {suite.name}, where only a mixer's own options can be set: use `seqbench sweep`"
            )
    return [Trial(suite, entry, model, options, where) for entry in suite.tasks]


def _resolved(model: ModelSpec, key: str) -> object:
    """The value that an option took: false, say, where the user wrote off."""
    for part in model.parts:
        for name, value in part.model_dump(mode="json")["options"].items():
            if fold(key) in (fold(name), fold(f"{part.name}.{name}")):
                return value
    raise KeyError(key)


def run_suite(suite: Suite, trials: list[Trial], options: Settings, where: Where) -> tuple[Verdict, Results]:
    """Like a run, the verdict is filed under its content, so one folder can hold many models and their edits."""
    for trial in trials:
        preflight(trial.base, where.local_device(), fit=not where.slurm)

    def follow(results: Results) -> Iterator[RunSpec]:
        return (spec for trial in trials for spec in trial.chosen(results))

    def timed(results: Results) -> Iterator[str]:
        for trial in trials:  # Neither the rate nor the seed changes the speed: one run a task will do.
            yield from [
                spec.id for spec in trial.chosen(results) if spec.id in results and results[spec.id].status == "ok"
            ][:1]

    first = [spec for trial in trials for spec in trial.grid.values()]
    total = len(first) + len(trials) * (len(suite.seeds) - 1)
    results = carry_out(first, where, total=total, follow=follow, timed=timed)
    tasks = []
    for trial in trials:
        repeats = trial.chosen(results)[1:]
        folders = [spec.folder_name for spec in (*trial.grid.values(), *repeats)]
        by_rate = {rate: results[key] for rate, key in trial.ids.items()}
        tasks.append(judge(trial.entry.group, by_rate, [results[spec.id] for spec in repeats], folders))
    model = trials[0].base.model
    verdict = Verdict(
        suite=suite.name,
        ranked=suite.ranked and model.backbone is not None,
        model=model.name,
        options={key: _resolved(model, key) for key in section(options, "model")},
        source_hash=model.source_hash,
        tasks=tasks,
    )
    content = hashlib.sha256(" ".join(spec.id for spec in first).encode()).hexdigest()[:10]
    path = where.out / f"{suite.name}-{model.file_name}-{content}.verdict.json"
    with locked(where.out):  # A command that takes the lock clears away half-written files.
        write_json(path, verdict.model_dump(mode="json"))
    return verdict, results
