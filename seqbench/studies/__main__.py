"""`python -m seqbench.studies docs/studies` judges and draws the data there again, and writes README.md."""

from collections import Counter
from pathlib import Path

import typer

from seqbench.core.files import write_text
from seqbench.report.figures import save_figure
from seqbench.runner.machines import Machines
from seqbench.studies.finding import judged, larger_command, load_study
from seqbench.studies.lab import Lab
from seqbench.studies.registry import STUDIES
from seqbench.studies.rows import Rows

_HEAD = """# The studies' results

Of {total} claims, {held} held, {failed} failed, and {undecided} are undecided. All are from `--size full`, and
[the manual](../evidence.md#studies) gives the settings and the method. A figure is *ahead* of its bar if all of its
interval is above it, and *behind* if all is below. A claim held if each of its figures came out as predicted.

`python -m seqbench.studies docs/studies` writes this page and its pictures from the CSV files beside it."""


def readme(folder: Path) -> str:
    parts, counts = [], Counter(held=0, failed=0, undecided=0)
    for name, about in STUDIES.items():
        claims, tables = judged(load_study(name), Rows.read(folder / f"{name}.csv"))
        counts.update(claim.status for claim in claims)
        parts += [f"## {name}", f"{about}. [Data]({name}.csv).", f"![The figure of {name}]({name}.png)"]
        for claim in claims:
            parts += [f"**{claim.status.capitalize()}:** {claim.text} {claim.note}".strip(), claim.table().markdown()]
            if claim.status == "undecided":
                command = larger_command(name, Lab(Path("runs", name), Machines("cpu"), "full"))
                parts.append(f"This could decide it: `{command}`")
        parts += [f"{title}\n\n{table.markdown()}" for title, table in tables.items()]
    return "\n\n".join([_HEAD.format(total=counts.total(), **counts), *parts]) + "\n"


def refresh(folder: Path) -> None:
    write_text(folder / "README.md", readme(folder))
    for name in STUDIES:
        save_figure(load_study(name).draw(Rows.read(folder / f"{name}.csv")), folder / f"{name}.png")


if __name__ == "__main__":
    typer.run(refresh)
