"""The board as a static site, with a CSV file for each suite."""

import base64
import hashlib
from pathlib import Path

from jinja2 import Environment, PackageLoader, StrictUndefined

from seqbench.core.errors import BadInput
from seqbench.core.files import write_text
from seqbench.leaderboard import curves, scatter
from seqbench.leaderboard.figures import figures
from seqbench.leaderboard.rows import Board, Row
from seqbench.records.entry import RunRecord
from seqbench.records.verdict import mean
from seqbench.report.results import at_lengths
from seqbench.report.tables import Cell, Table, at_least, number
from seqbench.tasks.ladders import Level

_MARK = '<meta name="generator" content="seqbench">'


def _is_ours(page: Path) -> bool:
    return page.is_file() and _MARK.encode() in page.read_bytes()[:1000]


def _csv(board: Board) -> str:
    """Every speed, beside its hardware, and each task's mean test score. A new column goes last, for users' scripts."""
    tasks, short, rows = [task.key for task in board.suite.tasks], board.table(None), []
    for row, cells in zip(board.rows, short.rows, strict=True):
        means = [row.scores[task].mean if task in row.scores else None for task in tasks]
        about = [row.status, row.hardware, row.entry.submission.author, row.entry.submission.description]
        rows.append([*cells[:4], *cells[6:-4], row.parameters, row.ess, row.tss, row.speed, *about, *means])
        rows[-1] += [row.state_cell, board.failures(row)]
    header = [*short.header[:4], *short.header[6:-4], "parameters", *short.header[-4:]]
    return Table([*header, "hardware", "author", "description", *tasks, board.state_name, "failed"], rows).csv() + "\n"


def _rungs(seeds: list[RunRecord], levels: list[Level]) -> str:
    """The mean score at each level."""
    means = (mean(run.rungs[place] for run in seeds if run.rungs) for place in range(len(levels)))
    return ", ".join(f"{'failed' if s is None else number(s)} at {at:g}" for at, s in zip(levels, means, strict=True))


def _task_table(board: Board, row: Row) -> Table:
    rows: list[list[Cell]] = []
    places = {str(task.speed.hardware) for task in row.entry.tasks.values() if task.speed}
    for key, scores in row.scores.items():
        record, summary = row.entry.tasks[key], row.entry.submission.tasks[key]
        seeds = "  ".join("failed" if score is None else number(score) for score in scores.seeds)
        state = at_least(record.state.state, record.state.lower_bound) if record.state else None
        state = state if board.ladders else row.memory(key, "total_tss")
        sizes = [record.parameters, state, row.memory(key, "ess"), row.memory(key, "tss")]
        speed = record.speed.train_tokens_per_s if record.speed else None
        lengths = [run.score_at_length if run.status == "ok" else None for run in row.entry.chosen(key)]
        notes = (
            [_rungs(row.entry.chosen(key), board.ladders[key].levels)]
            if board.ladders
            else at_lengths(lengths, scores.floor)
        )
        notes += [f"timed on {record.speed.hardware}"] if record.speed and len(places) > 1 else []
        rows.append(
            [key, scores.mean, summary.spread, scores.floor, seeds, f"{summary.lr:g}", *sizes, speed, ", ".join(notes)]
        )
    measures = ["parameters", board.state_name, "ESS", "TSS", "tokens/s"]
    return Table(["task", "score", "spread", "floor", "seeds", "lr", *measures, ""], rows)


def write_site(boards: list[Board], out: Path, overwrite: bool) -> None:
    """A folder that holds a site of seqbench's is brought up to date. Other files in it stay."""
    pages = Environment(
        loader=PackageLoader(__package__),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    scripts = (Path(__file__).parent / "templates" / name for name in ("tables.js", "pair.js"))
    script = "\n".join(path.read_text(encoding="utf-8") for path in scripts)
    digest = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    pages.globals |= {"number": number, "mean": mean, "script": script, "script_hash": digest, "mark": _MARK}
    pages.globals |= {"scatter": scatter, "curves": curves, "figures": figures}
    index = pages.get_template("index.html").render(boards=boards)
    files, entry_page = {out / "index.html": index}, pages.get_template("entry.html")
    for board in boards:
        files[out / f"{board.suite.name}.csv"] = _csv(board)
        for row in board.rows:
            page = entry_page.render(board=board, row=row, table=_task_table(board, row))
            files[out / "entries" / board.suite.name / f"{row.name}.html"] = page
    if not (overwrite or _is_ours(out / "index.html")) and (there := [path for path in files if path.exists()]):
        raise BadInput(f"{there[0]} exists and is not seqbench's: choose another --out, or pass --overwrite")
    for path, text in files.items():
        write_text(path, text)
    for stale in filter(_is_ours, set(out.glob("entries/*/*.html")) - set(files)):
        stale.unlink()
