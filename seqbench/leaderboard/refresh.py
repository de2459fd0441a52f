"""For maintainers: `python -m seqbench.leaderboard.refresh` rewrites what follows from the code and the board."""

import json
from pathlib import Path

from seqbench.core.files import read_text, write_text
from seqbench.leaderboard.board import read_boards
from seqbench.leaderboard.markdown import board_pages, headline, with_section
from seqbench.leaderboard.predictions import judge, predictions_markdown, tally
from seqbench.records.entry import SCHEMAS

_COMMAND = "python -m seqbench.leaderboard.refresh"
_PREDICTIONS = """# The board against published results

[The evidence](../docs/evidence.md#predictions) gives the rules and sources of these predictions.
`seqbench leaderboard predictions` prints the same tables, with a command for each undecided comparison.
"""
_DIALECT = {"$schema": "https://json-schema.org/draft/2020-12/schema"}


def derived_files(repository: Path) -> dict[Path, str]:
    """The JSON Schemas, and the pages that show the board."""
    board, readme = repository / "leaderboard", repository / "README.md"
    found = read_boards(board)
    predictions = judge(found)
    files = board_pages(found, board)
    for name, form in SCHEMAS.items():
        files[board / "schema" / f"{name}.json"] = json.dumps(_DIALECT | form.model_json_schema(), indent=2) + "\n"
    files[readme] = with_section(read_text(readme), _COMMAND, f"{headline(found[0])}\n\n{tally(predictions)}")
    files[board / "predictions.md"] = with_section(_PREDICTIONS, _COMMAND, predictions_markdown(predictions))
    return files


if __name__ == "__main__":
    for path, text in derived_files(Path()).items():
        write_text(path, text)
