"""The board as a static site, with a CSV file for each suite."""

import base64
import hashlib
import shlex
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined

from seqbench.core.errors import BadInput
from seqbench.core.files import write_text
from seqbench.leaderboard import svg
from seqbench.leaderboard.board import Board, Row, by_page, state_of
from seqbench.records.entry import SUBMISSIONS
from seqbench.records.ladder import SOLVED
from seqbench.report.points import undominated
from seqbench.report.reading import entry_arguments
from seqbench.report.results import length_notes
from seqbench.report.stats import TIE, Mean
from seqbench.report.table import Score, average
from seqbench.report.tables import Cell, Table, at_least, number

_MARK = '<meta name="generator" content="seqbench">'
_MOST_PAIRED = 50  # The outcomes of all pairs are in the page, and their number grows as the square.


def _is_ours(page: Path) -> bool:
    return page.is_file() and _MARK.encode() in page.read_bytes()[:1000]


def _csv(board: Board) -> str:
    """An ability may have a task's name, so it is also `ability.NAME`. A new column goes last, for users' scripts."""
    keys, rows = [task.key for task in board.suite.tasks], []
    for row in board.rows:
        about, (best, worst) = row.entry.submission, board.ranks(row) or ("unranked", None)
        cells = [best, row.name, *board.figures(row).values(), row.parameters, row.ess, row.tss, row.speed]
        cells += [row.status, row.hardware, about.author, about.description]
        cells += [row.scores[key].mean if key in row.scores else None for key in keys]
        abilities = [row.abilities[name].mean if row.abilities else None for name in board.groups]
        rows.append([*cells, row.state_cell, row.failures, worst, *abilities])
    header = ["rank", "entry", *board.figure_names, "parameters", "ESS", "TSS", "tokens/s", "status", "hardware"]
    header += ["author", "description", *keys, board.state_name, "failed", "worst rank"]
    return Table([*header, *(f"ability.{name}" for name in board.groups)], rows).csv() + "\n"


def _task_table(board: Board, row: Row) -> Table:
    rows: list[list[Cell]] = []
    places = {str(task.speed.hardware) for task in row.entry.tasks.values() if task.speed}
    for key, score in row.scores.items():
        speed = row.entry.tasks[key].speed
        seeds = "  ".join("failed" if each is None else number(each) for each in score.scores)
        sizes = [score.size.parameters, at_least(state_of(score), score.size.lower_bound)]
        sizes += [score.measured("ess"), score.measured("tss"), speed.train_tokens_per_s if speed else None]
        notes = [f"{'failed' if None in rung.seeds else number(rung.mean)} at {rung.level:g}" for rung in score.rungs]
        notes += score.remarks
        notes += length_notes(score) + ([f"timed on {speed.hardware}"] if speed and len(places) > 1 else [])
        rows.append([key, score.mean, score.spread, score.task.floor, seeds, f"{score.lr:g}", *sizes, ", ".join(notes)])
    measures = ["parameters", board.state_name, "ESS", "TSS", "tokens/s"]
    return Table(["task", "score", "spread", "floor", "seeds", "lr", *measures, ""], rows)


def _command(row: Row) -> str:
    """From the root of the repository."""
    about = row.entry.submission
    folder = Path("leaderboard", SUBMISSIONS, about.suite, about.name)
    only = [word for task in row.entry.tasks if about.score is None for word in ("--only", task)]
    return shlex.join(["seqbench", "eval", *entry_arguments(row.entry, folder), "--suite", about.suite, *only])


def _paired_scores(board: Board, row: Row) -> Iterator[tuple[str, str, Score | None]]:
    """The label, kind and score of each line of the table of two entries."""
    yield "score", "score", row.overall
    for group, keys in board.groups.items():
        scores = [row.scores[key] for key in keys if key in row.scores]
        yield group, "score", average(group, scores) if len(scores) == len(keys) else None
        yield from ((key, "task", row.scores.get(key)) for key in keys)


def _initial(first: Mean | None, second: Mean | None) -> str:
    return (first - second).interval.outcome()[0] if first and second else "-"


def _pairs(board: Board) -> dict[str, Any]:
    """For the script: each entry's lines as (label, kind, value, text), and each pair's outcomes by their initials."""
    lines, estimates = [], []
    for row in board.rows:
        own: list[tuple[str, str, float | None, str]] = []
        paired = list(_paired_scores(board, row))
        for label, kind, score in paired:
            text = f"{number(score.mean)} ± {number(score.spread)}" if score else "-"
            if score and score.rungs:
                text += f"\n{score.reach.short()} {score.task.unit}"
            failed = "\nfailed" if score and score.failure else ""
            own.append((label, kind, round(score.mean, 4) if score else None, text + failed))
        own.append(("parameters", "size", row.parameters, number(row.parameters)))
        own.append((board.state_name, "size", None if row.lower_bound else row.state, number(row.state_cell)))
        lines.append([*own, ("ESS", "size", row.ess, number(row.ess))])
        estimates.append([score.estimate if score else None for _, _, score in paired])
    top = estimates[:_MOST_PAIRED]
    return {"lines": lines, "outcomes": [["".join(map(_initial, first, second)) for second in top] for first in top]}


def write_site(boards: list[Board], out: Path, overwrite: bool) -> None:
    """A folder that holds a site of seqbench's is brought up to date. Other files in it stay."""
    pages = Environment(loader=PackageLoader(__package__), autoescape=True, undefined=StrictUndefined)
    pages.trim_blocks = pages.lstrip_blocks = True
    scripts = (Path(__file__).parent / "templates" / name for name in ("tables.js", "pair.js"))
    script = "\n".join(path.read_text(encoding="utf-8") for path in scripts)
    digest = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    pages.globals |= {"script": script, "script_hash": digest, "mark": _MARK, "SOLVED": SOLVED, "TIE": TIE}
    pages.globals |= {"number": number, "average": average, "undominated": undominated, "svg": svg, "pairs": _pairs}
    (current, earlier), index = by_page(boards), pages.get_template("index.html", globals={"most_paired": _MOST_PAIRED})
    files = {out / "index.html": index.render(boards=current, superseded=False)}
    files[out / "superseded.html"] = index.render(boards=earlier, superseded=True)
    entry_page = pages.get_template("entry.html")
    for board in boards:
        files[out / f"{board.suite.name}.csv"] = _csv(board)
        for row in board.rows:
            page = entry_page.render(board=board, row=row, table=_task_table(board, row), command=_command(row))
            files[out / "entries" / board.suite.name / f"{row.name}.html"] = page
    if not (overwrite or _is_ours(out / "index.html")) and (there := [path for path in files if path.exists()]):
        raise BadInput(f"{there[0]} exists and is not seqbench's: choose another --out, or pass --overwrite")
    for path, text in files.items():
        write_text(path, text)
    for stale in filter(_is_ours, set(out.glob("entries/*/*.html")) - set(files)):
        stale.unlink()
