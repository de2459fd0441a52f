"""Rerunning an entry. This is the one place where submitted code is executed."""

import shutil
import sys
from collections.abc import Sequence
from pathlib import Path

from seqbench.core.errors import BadInput, CheckFailed
from seqbench.core.files import atomic, write_json
from seqbench.core.names import choose, fold
from seqbench.core.sources import text_hash
from seqbench.layers.check import check_model
from seqbench.leaderboard.board import agrees, tolerance
from seqbench.leaderboard.validate import Reader, place_of
from seqbench.records.entry import REPRODUCTIONS, SOURCE, SUBMISSIONS, Entry, Reproduction, hardware_of
from seqbench.records.provenance import versions
from seqbench.records.result import require_none_leaked
from seqbench.report.tables import Table
from seqbench.runner.machines import Machines
from seqbench.runner.protocol import plan_suite, run_suite
from seqbench.runner.suites import Suite, load_suite


def _find_entry(reader: Reader, board: Path, name: str) -> Entry:
    """`name` is SUITE/NAME, or a NAME that one suite has. One on the board comes before those that ship."""
    folders = {place_of(path): path for path in sorted((board / SUBMISSIONS).glob("*/*"))}
    shipped = reader.shipped(board)
    names = {place: place.partition("/")[2] for place in (*folders, *shipped)}
    if "/" not in name:
        name = choose(name, names.values(), f"entry of {board}:")
        found = [place for place in names if fold(names[place]) == fold(name)]
        found = [place for place in found if place in folders] or found
        if len(found) > 1:
            raise BadInput(f"{name} is in several suites: name one of {', '.join(found)}")
        name = found[0]
    place = choose(name, names, f"entry of {board}:")
    entry = reader.entry(folders[place]) if place in folders else shipped[place]
    reader.require_sound()
    assert entry is not None
    return entry


def _rerun(entry: Entry, suite: Suite, by: str, out: Path, machines: Machines) -> Reproduction:
    """Only the files that the entry lists are run, from a copy."""
    model = entry.submission.model
    files = [str(entry.folder / SOURCE / file) for file in model.files]
    code = f"{model.fla_layer or ', '.join(files)}, with your rights" if files else "only seqbench's own baselines"
    print(f"This will execute the entry's code: {code}.", file=sys.stderr, flush=True)
    source = out.resolve() / f"{SOURCE}-{entry.content_hash[:10]}"
    for file in () if model.fla_layer else model.files:  # The package ships no entry's files.
        with atomic(source / file) as temporary:
            shutil.copyfile(entry.folder / SOURCE / file, temporary)

    options = {f"model.{key}": value for key, value in model.options.items()}
    trials = plan_suite(suite, entry.model_name(source), options, machines)
    findings = check_model(trials[0].base, trials[0].base.task.load(), machines.local_device())
    if failed := [f"{finding.check}: {finding.detail}" for finding in findings if finding.outcome == "failed"]:
        raise CheckFailed("\n  ".join([f"{entry.submission.name} fails `check`:", *failed]))
    verdict, results, _ = run_suite(suite, trials, options, out, machines)
    require_none_leaked(list(results.values()))
    return Reproduction(
        format=1,
        by=by,
        entry_hash=entry.content_hash,
        hardware=hardware_of(results.values()),
        versions=versions(),
        scores={task.key: found.scores for task, found in zip(suite.tasks, verdict.tasks, strict=True)},
    )


def reproduce(
    board: Path, name: str, by: str, only: Sequence[str], out: Path | None, machines: Machines
) -> tuple[str, bool]:
    """Rerun the whole protocol on those tasks and file a record. Return a report, and whether every task agreed."""
    reader = Reader()
    entry = _find_entry(reader, board, name)
    suite, name = load_suite(entry.submission.suite), entry.submission.name
    entered = tuple(task for task in suite.tasks if task.key in entry.tasks)
    suite = suite.model_copy(update={"tasks": entered, "ranked": entered == suite.tasks}).only(only, name)
    record = _rerun(entry, suite, by, out or Path("runs", f"reproduce-{name}"), machines)
    path = board / REPRODUCTIONS / suite.name / name / f"{text_hash([record.model_dump_json().encode()])[:12]}.json"
    write_json(path, record.model_dump(mode="json"))

    rows = []
    for key, seeds in record.scores.items():
        rules = reader.rules[suite.name][key]
        claimed, rerun = rules.score([run.score for run in entry.chosen(key)]), rules.score(seeds)
        outcome = "agrees" if agrees(claimed, rerun) else "differs"
        rows.append((key, claimed.mean, rerun.mean, tolerance(rerun), outcome))
    table = Table(["task", "entry", "rerun", "tolerance", "result"], rows)
    own = "" if entry.is_independent(record) else "\nYou are the entry's author, so its row stays self-reported."
    return f"{table.text()}\n\nrecorded in {path}{own}", all(row[-1] == "agrees" for row in rows)
