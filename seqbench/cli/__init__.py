"""The command line. Each command imports what it needs when it runs, so that --help is quick."""

import io
import logging
import os
import sys
import warnings
from typing import Any

import typer

from seqbench.cli import catalog, data, leaderboard, questions, report, runs
from seqbench.cli.output import results_only
from seqbench.core.errors import BadInput, CheckFailed, explain_error
from seqbench.core.names import fold
from seqbench.core.progress import RUNS_LOG
from seqbench.core.user_code import forget_files

app = typer.Typer(
    help="Synthetic sequence tasks, baselines and effective state-size for new sequence layers.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"token_normalize_func": fold, "help_option_names": ["-h", "--help"]},
)

_COMMANDS = (
    *(catalog.list_, catalog.show),
    *(data.generate, data.download, data.import_, data.verify),
    *(runs.check, runs.eval_, questions.compare, questions.inspect, questions.score, report.ess, runs.distill),
    *(runs.sweep, report.report, runs.study),
)
for command in _COMMANDS:
    app.command(command.__name__.rstrip("_"))(results_only()(command))
app.add_typer(leaderboard.app, name="leaderboard")


@app.callback()
def _root() -> None:
    forget_files()
    logging.basicConfig(format="%(message)s", stream=sys.stderr)
    logging.getLogger("seqbench").setLevel(logging.INFO if sys.stderr.isatty() else logging.WARNING)
    logging.getLogger(RUNS_LOG).setLevel(logging.INFO)


def _show_warning(message: Warning | str, *_: Any, **__: Any) -> None:
    print(f"warning: {message}", file=sys.stderr)


def main(args: list[str] | None = None) -> None:
    """Exit with 0 on success, 1 when a check fails and 2 for bad input."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # As Python does for standard error.
    # torch's threads otherwise spin while they wait, which takes the core from the one that they wait for.
    os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
    try:
        with warnings.catch_warnings():
            warnings.showwarning = _show_warning
            app(args, prog_name="seqbench")
    except (BadInput, CheckFailed) as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(2 if isinstance(error, BadInput) else 1)
    except (Exception, SystemExit) as error:
        if (text := explain_error(error)) is None:
            raise
        print(text, file=sys.stderr)
        sys.exit(1)
