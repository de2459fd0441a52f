"""Getting the scores of a comparison: from the board's entries, from finished runs, and by training."""

import itertools
import logging
import time
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from seqbench.comparing.differences import Difference, Differences
from seqbench.comparing.looks import LOOKS, Pair, look
from seqbench.comparing.sides import SUITE, Side, chosen_ladders, require_all_differ, sides_of
from seqbench.comparing.state import size_of, unequal, with_equal_state
from seqbench.core.errors import CheckFailed
from seqbench.core.settings import Settings
from seqbench.layers.classes import ModelArgument, plain_name
from seqbench.records.result import require_none_leaked
from seqbench.records.shipped import shipped_entries
from seqbench.records.verdict import Size
from seqbench.report.reading import of_entry, seed_of, suite_task
from seqbench.report.table import OVERALL, Model, Score, average, grouped, overall
from seqbench.runner.machines import Machines, OutOfTime, Runner, running, search_rates
from seqbench.runner.protocol import Trial
from seqbench.runner.suites import Search
from seqbench.train.course import why_no_rung
from seqbench.train.identity import RunFolders
from seqbench.train.run import preflight

_BOARDS = (SUITE, "frontier-v2", "classic-v1")

log = logging.getLogger("seqbench")


def _on_the_board(side: Side, trial: Trial) -> Score | None:
    """A shipped entry's score, if its runs are the ones that would be trained here."""
    assert side.suite
    names, search = ",".join(map(plain_name, side.parts)), side.suite.search(trial.entry)
    for entry in (entry for suite in _BOARDS for entry in shipped_entries(suite).values()):
        if entry.model_name(Path()) != names:
            continue
        spec = trial.base.model_copy(update={"device": "cpu"})
        spec = spec.with_model(source_hash=entry.submission.model.source_hash) if spec.model.is_users else spec
        for key, score in of_entry(entry, only=[spec.fingerprint]).items():
            is_same = entry.chosen(key)[0].id == spec.with_train(lr=score.lr).id
            if is_same and score.task.longer == trial.entry.longer and (search.widen or score.lr in search.rates):
                return score
    return None


class _Ladder:
    """One side on one ladder, with as many seeds as have been asked for."""

    def __init__(self, side: Side, trial: Trial) -> None:
        assert side.suite
        self.spec, self.search = trial.base.with_train(state_budget=0), side.suite.search(trial.entry)
        task = suite_task(SUITE, trial.entry)
        task = task._replace(name=Path(task.name).stem, fingerprint=self.spec.fingerprint)
        self.score = (_on_the_board(side, trial) or Score(Model(""), task, []))._replace(task=task)
        self.score, self.shipped = self.score._replace(model=Model(side.label)), len(self.score.seeds)
        self.folder = ""

    def wanted(self, seeds: int) -> Search:
        return (
            Search((self.score.lr,), range(self.shipped, seeds))
            if self.shipped
            else self.search._replace(seeds=range(seeds))
        )


def _extend(runner: Runner, ladders: Sequence[_Ladder], seeds: int) -> None:
    short = [ladder for ladder in ladders if len(ladder.score.seeds) < seeds]
    found = search_rates(runner, [(ladder.spec, ladder.wanted(seeds)) for ladder in short])
    require_none_leaked(list(runner.results.values()))
    for ladder, (_, chosen) in zip(short, found, strict=True):
        runs, score = [runner.results[spec.id].part(ladder.score.task.longer) for spec in chosen], ladder.score
        every = [*score.seeds[: ladder.shipped], *map(seed_of, runs)]
        ladder.score = score._replace(seeds=every, lr=chosen[0].train.lr, size=Size.of(runs))
        ladder.folder = runner.folders.of(chosen[0]).folder.as_posix()


def _usable(sides: Sequence[Side], machines: Machines, notes: list[str]) -> list[str]:
    """The ladders that every side can train on."""
    usable = [trial.entry.label for trial in max((side.trials for side in sides), key=len)]
    for side, label in itertools.product(sides, list(usable)):
        trial = next((trial for trial in side.trials if trial.entry.label == label), None)
        reason = why_no_rung(trial.base, machines.local_device()) if trial else "it is a whole model"
        if reason and label in usable:
            notes.append(f"{label} is left out, for the sake of {side.label}: {reason}.")
            usable.remove(label)
    if not usable:
        raise CheckFailed(notes[-1])
    return usable


def _questions(sides: Sequence[Side], abilities: Sequence[str]) -> Iterator[tuple[int, int, str]]:
    """The overall score comes last, as it needs seeds on every ladder."""
    for ability in (*abilities, OVERALL) if len(abilities) > 1 else abilities:
        pairs = itertools.combinations(range(len(sides)), 2)
        yield from ((a, b, ability) for a, b in pairs if sides[a].at == sides[b].at)


def compare(
    models: Sequence[ModelArgument],
    settings: Settings,
    vary: Mapping[str, Sequence[Any]],
    only: Sequence[str],
    equal_state: str | None,
    minutes: float,
    machines: Machines,
    out: Path,
    elsewhere: Sequence[Path],
) -> Differences:
    """`elsewhere` has folders of runs, whose finished ones are used where they are."""
    deadline, suite, device = time.monotonic() + 60 * minutes, chosen_ladders(only), machines.local_device()
    machines.require_ready(out)
    sides = sides_of(models, settings, vary)
    if equal_state:
        meetings = grouped(sides, lambda side: str(side.at)).values()
        sides = [side for rivals in meetings for side in with_equal_state(rivals, equal_state, suite, machines)]
    sides, notes = [side.planned(suite, machines) for side in sides], list[str]()
    require_all_differ(sides, device)
    usable, folders = _usable(sides, machines, notes), RunFolders(out / "runs", device, elsewhere)
    ladders = [[_Ladder(side, trial) for trial in side.trials if trial.entry.label in usable] for side in sides]
    for ladder in itertools.chain(*ladders):
        if not ladder.shipped and not folders.of(ladder.spec).result:
            preflight(ladder.spec, device, here=not machines.slurm)
    questions = list(_questions(sides, list(grouped(ladders[0], lambda each: str(each.score.task.group)))))
    sizes = {side.label: size_of(own[0].spec, device) for side, own in zip(sides, ladders, strict=True)}
    for note in dict.fromkeys(note for a, b, _ in questions for note in unequal(sizes, sides[a].label, sides[b].label)):
        log.warning(note)
    log.warning(
        "comparing on %d seeds, and on up to %d where that leaves it undecided. No run starts after %g minutes",
        *(LOOKS[0], LOOKS[-1], minutes),
    )

    def scores(question: tuple[int, int, str], seeds: int) -> Pair | None:
        *places, ability = question
        both = [[each for each in ladders[place] if ability in (OVERALL, each.score.task.group)] for place in places]
        try:
            _extend(runner, [*both[0], *both[1]], seeds)
        except OutOfTime:
            return None
        a, b = ([each.score._replace(seeds=each.score.seeds[:seeds]) for each in own] for own in both)
        return (overall(a), overall(b)) if ability == OVERALL else (average(ability, a), average(ability, b))

    with running(out, machines, [each.spec for own in ladders for each in own], folders) as runner:
        runner.deadline = deadline
        found = look(questions, scores)
    differences = [
        Difference(sides[a], sides[b], name, found.get((a, b, name)))
        for a, b, name in sorted(questions, key=lambda each: each[:2])
    ]
    runs = {
        side.label: {e.score.task.name: e.folder for e in own if e.folder}
        for side, own in zip(sides, ladders, strict=True)
    }
    return Differences(differences, [[each.score for each in own] for own in ladders], sizes, runs, minutes, notes)
