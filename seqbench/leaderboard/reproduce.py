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
from seqbench.leaderboard.scoring import agrees, tolerance
from seqbench.leaderboard.validate import Reader, place_of
from seqbench.records.entry import REPRODUCTIONS, SOURCE, SUBMISSIONS, Entry, Reproduction, hardware_of
from seqbench.records.provenance import versions
from seqbench.records.result import require_none_leaked
from seqbench.report.tables import Table
from seqbench.runner.machines import Machines
from seqbench.runner.protocol import plan_suite, run_suite
from seqbench.runner.suites import load_suite


def find_entry(reader: Reader, board: Path, name: str) -> Entry:
    """`name` is SUITE/NAME, or a NAME that one suite has. One on the board comes before those that ship."""
    folders = {place_of(path): path for path in sorted((board / SUBMISSIONS).glob("*/*"))}
    places = [*folders, *reader.shipped(board)]
    if "/" not in name:
        name = choose(name, dict.fromkeys(place.partition("/")[2] for place in places), f"entry of {board}:")
        found = [place for place in places if fold(place.partition("/")[2]) == fold(name)]
        found = [place for place in found if place in folders] or found
        if len(found) > 1:
            raise BadInput(f"{name} is in several suites: name one of {', '.join(found)}")
        name = found[0]
    place = choose(name, places, f"entry of {board}:")
    entry = reader.entry(folders[place]) if place in folders else reader.shipped(board)[place]
    reader.require_sound()
    assert entry is not None
    return entry


def reproduce(
    board: Path, name: str, by: str, only: Sequence[str], out: Path | None, machines: Machines
) -> tuple[str, bool]:
    """Rerun the whole protocol on those tasks and file a record. Return a report, and whether every task agreed."""
    reader = Reader()
    entry = find_entry(reader, board, name)
    submission = entry.submission
    suite = load_suite(submission.suite)
    entered = tuple(task for task in suite.tasks if task.key in submission.tasks)
    suite = suite.model_copy(update={"tasks": entered, "ranked": entered == suite.tasks}).only(only, submission.name)
    out = out or Path("runs", f"reproduce-{submission.name}")

    files = [str(entry.folder / SOURCE / file) for file in submission.model.files]
    code = f"{', '.join(files)}, with your rights" if files else "only seqbench's own baselines"
    print(f"This will execute the entry's code: {code}.", file=sys.stderr, flush=True)
    source = out.resolve() / f"{SOURCE}-{entry.content_hash[:10]}"
    for file in submission.model.files:
        with atomic(source / file) as temporary:
            shutil.copyfile(entry.folder / SOURCE / file, temporary)

    options = {f"model.{key}": value for key, value in submission.model.options.items()}
    trials = plan_suite(suite, entry.model_name(source), options, machines)
    first = trials[0].base
    if failed := [f for f in check_model(first, first.task.load(), machines.local_device()) if f.outcome == "failed"]:
        raise CheckFailed(
            "\n  ".join([f"{submission.name} fails `check`:", *(f"{f.check}: {f.detail}" for f in failed)])
        )
    verdict, results, _ = run_suite(suite, trials, options, out, machines)
    require_none_leaked(list(results.values()))

    record = Reproduction(
        format=1,
        by=by,
        entry_hash=entry.content_hash,
        hardware=hardware_of(results.values()),
        versions=versions(),
        scores={task.key: found.scores for task, found in zip(suite.tasks, verdict.tasks, strict=True)},
    )
    digest = text_hash([record.model_dump_json().encode()])[:12]
    path = board / REPRODUCTIONS / submission.suite / submission.name / f"{digest}.json"
    write_json(path, record.model_dump(mode="json"))

    claimed = reader.scores(entry)
    reruns = {key: claimed[key]._replace(seeds=scores) for key, scores in record.scores.items()}
    agreed = {key: agrees(claimed[key], rerun) for key, rerun in reruns.items()}
    rows = [(k, claimed[k].mean, r.mean, tolerance(r), "agrees" if agreed[k] else "differs") for k, r in reruns.items()]
    own = "" if entry.is_independent(record) else "\nYou are the entry's author, so its row stays self-reported."
    table = Table(["task", "entry", "rerun", "tolerance", "result"], rows)
    return f"{table.text()}\n\nrecorded in {path}{own}", all(agreed.values())
