"""For maintainers: `python -m seqbench.leaderboard.refresh` rewrites what follows from the code and the board."""

import json
from pathlib import Path

from seqbench.core.files import read_text, write_text
from seqbench.leaderboard.markdown import board_readme, headline, with_section
from seqbench.leaderboard.predictions import judge, predictions_markdown, tally
from seqbench.leaderboard.rows import boards
from seqbench.leaderboard.validate import Reader
from seqbench.records.entry import SCHEMAS

_COMMAND = "python -m seqbench.leaderboard.refresh"
_DIALECT = {"$schema": "https://json-schema.org/draft/2020-12/schema"}


def derived_files(repository: Path) -> dict[Path, str]:
    """The JSON Schemas, and the pages that show the board."""
    reader, board = Reader(), repository / "leaderboard"
    entries = reader.board(board)
    reader.require_sound()
    found = boards(reader, entries)
    predictions = judge(found)
    files = {board / "README.md": board_readme(found, board / "README.md")}
    for name, form in SCHEMAS.items():
        files[board / "schema" / f"{name}.json"] = json.dumps(_DIALECT | form.model_json_schema(), indent=2) + "\n"
    for page, section in (
        (repository / "README.md", f"{headline(found[0])}\n\n{tally(predictions)}"),
        (repository / "docs" / "predictions.md", predictions_markdown(predictions)),
    ):
        files[page] = with_section(read_text(page), _COMMAND, section)
    return files


if __name__ == "__main__":
    for path, text in derived_files(Path()).items():
        write_text(path, text)
