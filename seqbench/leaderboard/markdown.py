"""The board's tables in Markdown pages."""

import re
from pathlib import Path

from seqbench.core.files import read_text, write_text
from seqbench.leaderboard.board import Board, by_page
from seqbench.report.baselines import CONTROL, HEADLINE
from seqbench.report.tables import Cell, Table, markdown_text

_END = "<!-- to here -->"
_PAGES = {"README.md": "Leaderboard", "superseded.md": "Superseded boards"}
_BEST = 3


def with_section(page: str, command: str, section: str) -> str:
    """Only what is between the two markers changes. A page without them gains them at its end."""
    start = f"<!-- `{command}` writes from here -->"
    marked = f"{start}\n\n{section}\n\n{_END}"
    new, found = re.subn(f"{re.escape(start)}.*?{re.escape(_END)}", lambda _: marked, page, count=1, flags=re.DOTALL)
    return new if found else f"{page}\n{marked}\n"


def _section(board: Board) -> str:
    hardware = next(iter(board.hardware), None)
    notes = [f"Tokens/s are for training on: {markdown_text(hardware)}."] if hardware else []
    notes += [markdown_text(note) for note in board.notes]
    body = [board.table(hardware).markdown(), " ".join(notes)] if board.rows else ["Nobody has submitted a run."]
    return "\n\n".join(filter(None, [f"### {board.suite.name}", board.suite.description, *body]))


def board_pages(boards: list[Board], folder: Path) -> dict[Path, str]:
    pages = {}
    for (name, title), shown in zip(_PAGES.items(), by_page(boards), strict=True):
        page = read_text(folder / name) if (folder / name).exists() else f"# {title}\n"
        pages[folder / name] = with_section(page, "seqbench leaderboard build", "\n\n".join(map(_section, shown)))
    return pages


def write_pages(boards: list[Board], folder: Path) -> None:
    for path, text in board_pages(boards, folder).items():
        if not path.exists() or text != read_text(path):
            write_text(path, text)


def headline(board: Board) -> str:
    """For the front page: the best entries, those that every verdict names, and the control."""
    rows: list[list[Cell]] = []
    for place, row in enumerate(board.rows):
        if row.overall and (place < _BEST or row.name in (*HEADLINE, CONTROL)):
            score = f"{row.overall.mean:.3f} ± {row.overall.spread:.3f}"
            groups = [f"{ability.mean:.2f}" for ability in row.abilities.values()]
            rows.append([board.rank(row), row.name, score, row.parameters, row.state_cell, *groups])
    table = Table(["rank", "layer", "score", "parameters", "state", *board.groups], rows)
    failed = [f"{row.name} had failures." for row in board.rows if row.failures and row.name in [r[1] for r in rows]]
    return f"{table.markdown()}\n\n{markdown_text(' '.join(failed))}".strip()
