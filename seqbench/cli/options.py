"""Arguments and options that several commands share."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from seqbench.core.errors import BadInput
from seqbench.core.files import refuse_to_replace
from seqbench.core.names import fold
from seqbench.core.settings import gather, section

if TYPE_CHECKING:
    from seqbench.tasks.ladders import Ladder


def option(flag: str, metavar: str, text: str, **limits: Any) -> Any:
    return typer.Option(flag, metavar=metavar, help=text, **limits)


TaskName = Annotated[
    str | None, typer.Argument(metavar="[TASK]", help="name/preset; a bare name means mini. Or file.py:Class.")
]
LadderName = Annotated[str | None, option("--ladder", "NAME|FILE.toml", "One task at several difficulties.")]
OutFolder = Annotated[Path, option("--out", "DIR", "The folder to write.")]
Assignments = Annotated[list[str] | None, option("--set", "KEY=VALUE", "Override a setting. Repeatable.")]
Config = Annotated[Path | None, option("--config", "FILE.toml", "The same keys as --set.")]
Seed = Annotated[int, option("--seed", "S", "The random seed.", min=0, max=2**63 - 1)]
Workers = Annotated[int | None, option("--workers", "W", "How many work side by side.", min=1, max=1024)]
Device = Annotated[str, option("--device", "D", "auto, cpu, cuda, cuda:N or mps.")]
Overwrite = Annotated[bool, typer.Option("--overwrite", help="Replace what seqbench wrote there before.")]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]
Plot = Annotated[Path | None, option("--plot", "FILE.pdf|svg|png", "Draw a figure, with its data.")]
ModelName = Annotated[str, option("--model", "MODEL", "A baseline, file.py:NAME or module:NAME; a,b for a hybrid.")]
OwnModel = Annotated[str | None, option("--model", "MODEL", "Where your own class is, if the run is of one.")]
Slurm = Annotated[Path | None, option("--slurm", "FILE.toml", "Send the runs to Slurm with these job settings.")]
Only = Annotated[list[str] | None, option("--only", "TASK", "Only this task of the suite. Repeatable.")]


def require_free_plot(plot: Path | None, overwrite: bool) -> None:
    if plot:
        from seqbench.report.figures import check_picture_path

        check_picture_path(plot, overwrite)
        refuse_to_replace(plot.with_suffix(".csv"), overwrite)


def task_or_ladder(
    name: str | None, ladder: str | None, config: Path | None, assignments: list[str] | None
) -> "Ladder":
    """For a command that takes only `task.*` keys. A ladder needs no --ladder unless a task has its name."""
    from seqbench.tasks.ladders import Ladder, is_ladder_file, ladder_names, load_ladder
    from seqbench.tasks.lookup import get_task
    from seqbench_generators.registry import TASKS

    if (name is None) == (ladder is None):
        raise BadInput("name either a TASK, such as mqar, or a ladder, as in --ladder recall")
    params = section(gather(config, assignments, ["task"]), "task")
    if name is None or is_ladder_file(name) or fold(name) in set(ladder_names()) - set(TASKS):
        return load_ladder(str(ladder or name), params)
    return Ladder.of(get_task(name, **params))
