"""For maintainers: `python -m seqbench.leaderboard.refresh` rewrites what follows from the code and the board."""

from pathlib import Path
from typing import Any

from seqbench.core.files import write_json
from seqbench.leaderboard import baselines
from seqbench.leaderboard.schema import SCHEMAS
from seqbench.leaderboard.validate import Reader


def derived_files(board: Path) -> dict[Path, Any]:
    """The JSON Schemas, and the scores of each whole entry that is a baseline under its own name and options."""
    reader = Reader()
    shipped: dict[str, dict[str, Any]] = {}
    entries = reader.board(board)
    reader.require_sound()
    for entry in entries:
        suite, name, model = entry.submission.suite, entry.submission.name, entry.submission.model
        if entry.model_name(board) == name and not model.options and entry.submission.score is not None:
            shipped.setdefault(suite, {})[name] = {key: task.seeds for key, task in reader.scores(entry).items()}
    dialect = {"$schema": "https://json-schema.org/draft/2020-12/schema"}
    schemas = {board / "schema" / f"{name}.json": dialect | form.model_json_schema() for name, form in SCHEMAS.items()}
    return schemas | {baselines.PATH: shipped}


if __name__ == "__main__":
    for path, content in derived_files(Path("leaderboard")).items():
        write_json(path, content)
