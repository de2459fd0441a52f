"""Validating and building a board of 1,000 entries, which are copies of the real ones."""

import json
import shutil
import tempfile
from pathlib import Path

from benchmarks.timing import command, show

ENTRIES = sorted(Path(__file__).parents[1].glob("leaderboard/submissions/ladder-v1/*"))


def fill(board, count):
    for number in range(count):
        folder = shutil.copytree(ENTRIES[number % len(ENTRIES)], board / "submissions/ladder-v1" / f"copy-{number}")
        submission = json.loads((folder / "submission.json").read_text())
        (folder / "submission.json").write_text(json.dumps(submission | {"name": folder.name}))


def measure(count):
    with tempfile.TemporaryDirectory() as board:
        fill(Path(board), count)
        validating = command("leaderboard", "validate", "--board", board)
        building = command("leaderboard", "build", "--board", board, "--out", f"{board}/site")
    rows = [["validate", validating, None], ["build, which validates too", building, 60]]
    show(f"A board of {count:,} entries", ["Command", "Seconds", "Target"], rows)


if __name__ == "__main__":
    measure(1000)
