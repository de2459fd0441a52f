"""For maintainers: `python -m seqbench.leaderboard.refresh` rewrites what follows from the code and the board."""

from pathlib import Path
from typing import Any

from seqbench.core.files import write_json
from seqbench.leaderboard import baselines
from seqbench.leaderboard.rules import TaskRules
from seqbench.leaderboard.schema import SCHEMAS, Entry
from seqbench.leaderboard.validate import Reader
from seqbench.report.comparison import Climbs
from seqbench.runs.verdict import Size


def _is_baseline(entry: Entry) -> bool:
    """A whole entry under a baseline's own name, followed by any switches that it turns on: deltanet-negative."""
    model = entry.submission.model
    switched = all(value is True for value in model.options.values())
    named = "-".join([entry.model_name(Path()), *model.options]) == entry.submission.name
    return named and switched and entry.submission.score is not None


def _by_rate(entry: Entry, rules: TaskRules) -> dict[str, Any]:
    key, found = rules.entry.key, {}
    record, rates = entry.tasks[key], {"best": entry.submission.tasks[key].lr}
    state = record.state.model_dump(include={"state", "lower_bound"}) if record.state else {}
    for name, rate in (rates | {"middle": rules.suite.middle_rate(rules.entry)}).items():
        runs = sorted((run for run in record.runs if run.lr == rate), key=lambda run: run.seed)
        scores = [[score and round(score, 4) for score in run.rungs] or None for run in runs]
        climbs = Climbs(
            areas=[run.score for run in runs], scores=scores, size=Size(parameters=record.parameters, **state)
        )
        found[name] = climbs.model_dump(mode="json")
    return found


def derived_files(board: Path) -> dict[Path, Any]:
    """The JSON Schemas, and the baselines' scores."""
    reader = Reader()
    shipped: dict[str, dict[str, Any]] = {}
    ladders: dict[str, dict[str, Any]] = {}
    entries = reader.board(board)
    reader.require_sound()
    for entry in entries:
        suite, name, rules = entry.submission.suite, entry.submission.name, reader.rules[entry.submission.suite]
        if not _is_baseline(entry):
            continue
        if any(rule.entry.ladder for rule in rules.values()):
            ladders.setdefault(suite, {})[name] = {key: _by_rate(entry, rule) for key, rule in rules.items()}
        elif not entry.submission.model.options:
            shipped.setdefault(suite, {})[name] = {key: task.seeds for key, task in reader.scores(entry).items()}
    dialect = {"$schema": "https://json-schema.org/draft/2020-12/schema"}
    schemas = {board / "schema" / f"{name}.json": dialect | form.model_json_schema() for name, form in SCHEMAS.items()}
    return schemas | {baselines.PATH: shipped, baselines.LADDERS_PATH: ladders}


if __name__ == "__main__":
    for path, content in derived_files(Path("leaderboard")).items():
        write_json(path, content)
