"""The board as a static site, a CSV file for each suite, and the table in its README."""

import base64
import hashlib
import re
from pathlib import Path

from jinja2 import Environment, PackageLoader, StrictUndefined

from seqbench.core.errors import BadInput
from seqbench.core.files import read_text, write_text
from seqbench.leaderboard.rows import Board, Row
from seqbench.leaderboard.scatter import HEIGHT, WIDTH, scatter
from seqbench.leaderboard.schema import RunRecord
from seqbench.report.results import at_lengths
from seqbench.report.tables import Cell, Table, markdown_text, number
from seqbench.runs.verdict import mean
from seqbench.tasks.ladders import Ladder, Level

_MARK = '<meta name="generator" content="seqbench">'
_START, _END = "<!-- `seqbench leaderboard build` writes from here -->", "<!-- to here -->"


def _is_ours(page: Path) -> bool:
    return page.is_file() and _MARK.encode() in page.read_bytes()[:1000]


def _csv(board: Board) -> str:
    """Every speed, beside its hardware, and each task's mean test score."""
    tasks, short = [task.key for task in board.suite.tasks], board.table(None)
    speed, rows = short.header.index("tokens/s"), []
    for row, cells in zip(board.rows, short.rows, strict=True):
        means = [row.scores[task].mean if task in row.scores else None for task in tasks]
        about = [row.hardware, row.entry.submission.author, row.entry.submission.description]
        rows.append([*cells[:speed], row.speed, *cells[speed + 1 :], *about, *means])
    return Table([*short.header, "hardware", "author", "description", *tasks], rows).csv() + "\n"


def _rungs(seeds: list[RunRecord], levels: list[Level]) -> str:
    """The mean score at each level."""
    means = (mean(run.rungs[place] for run in seeds if run.rungs) for place in range(len(levels)))
    return ", ".join(f"{number(score)} at {level:g}" for level, score in zip(levels, means, strict=True))


def _task_table(row: Row, ladders: dict[str, list[Level]]) -> Table:
    rows: list[list[Cell]] = []
    for key, scores in row.scores.items():
        record, summary = row.entry.tasks[key], row.entry.submission.tasks[key]
        seeds = "  ".join("failed" if score is None else number(score) for score in scores.seeds)
        sizes = [row.state(key, "ess"), row.state(key, "tss"), record.parameters]
        speed = record.speed.train_tokens_per_s if record.speed else None
        lengths = ", ".join(at_lengths([run.score_at_length for run in row.entry.chosen(key)], scores.floor))
        notes = lengths or _rungs(row.entry.chosen(key), ladders.get(key, []))
        rows.append([key, scores.mean, summary.spread, scores.floor, seeds, f"{summary.lr:g}", *sizes, speed, notes])
    return Table(["task", "score", "spread", "floor", "seeds", "lr", "ESS", "TSS", "parameters", "tokens/s", ""], rows)


def write_site(boards: list[Board], out: Path, overwrite: bool) -> None:
    """A folder that holds a site of seqbench's is brought up to date. Other files in it stay."""
    pages = Environment(
        loader=PackageLoader(__package__),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    script = (Path(__file__).parent / "templates" / "tables.js").read_text(encoding="utf-8")
    digest = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    pages.globals |= {"number": number, "mean": mean, "script": script, "script_hash": digest, "mark": _MARK}
    index = pages.get_template("index.html").render(boards=boards, scatter=scatter, width=WIDTH, height=HEIGHT)
    files, entry_page = {out / "index.html": index}, pages.get_template("entry.html")
    for board in boards:
        files[out / f"{board.suite.name}.csv"] = _csv(board)
        loaded = {task.key: task.load() for task in board.suite.tasks if task.ladder}
        ladders = {key: [rung.level for rung in one.tested] for key, one in loaded.items() if isinstance(one, Ladder)}
        for row in board.rows:
            page = entry_page.render(row=row, table=_task_table(row, ladders))
            files[out / "entries" / board.suite.name / f"{row.name}.html"] = page
    if not (overwrite or _is_ours(out / "index.html")) and (there := [path for path in files if path.exists()]):
        raise BadInput(f"{there[0]} exists and is not seqbench's: choose another --out, or pass --overwrite")
    for path, text in files.items():
        write_text(path, text)
    for stale in filter(_is_ours, set(out.glob("entries/*/*.html")) - set(files)):
        stale.unlink()


def markdown(boards: list[Board]) -> str:
    sections = []
    for board in boards:
        hardware = next(iter(board.hardware), None)
        speeds = f"\n\nTokens/s are for training on: {markdown_text(hardware)}." if hardware else ""
        body = board.table(hardware).markdown() + speeds if board.rows else "Nobody has submitted a run."
        sections.append(f"### {board.suite.name}\n\n{board.suite.summary}.\n\n{body}")
    return "\n\n".join(sections)


def write_readme(boards: list[Board], path: Path) -> None:
    """Only what is between the two markers changes. A file without them gains them at its end."""
    text = read_text(path) if path.exists() else "# Leaderboard\n"
    table = f"{_START}\n\n{markdown(boards)}\n\n{_END}"
    new, found = re.subn(f"{re.escape(_START)}.*?{re.escape(_END)}", lambda _: table, text, count=1, flags=re.DOTALL)
    if new != text or not found:
        write_text(path, new if found else f"{text}\n{table}\n")
