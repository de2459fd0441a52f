"""The command that measures effective state-size."""

import json
import math
from pathlib import Path
from typing import Annotated

import typer

from seqbench.cli.options import AsJson, Overwrite, OwnModel
from seqbench.cli.output import emit
from seqbench.core.errors import BadInput


def ess(
    run: Annotated[Path | None, typer.Argument(metavar="RUN_DIR", help="A finished run.")] = None,
    operator: Annotated[Path | None, typer.Option("--operator", metavar="FILE.npy", help="A matrix T.")] = None,
    hf: Annotated[str | None, typer.Option("--hf", metavar="MODEL_ID", help="A pretrained language model.")] = None,
    text: Annotated[str | None, typer.Option("--text", help="What the language model reads.")] = None,
    model: OwnModel = None,
    channels: Annotated[int, typer.Option("--channels", min=1, help="With --operator: channels that T mixes.")] = 1,
    tolerance: Annotated[list[float] | None, typer.Option("--tolerance", help="Repeatable. [default: 0.001]")] = None,
    causal: Annotated[bool, typer.Option("--causal", help="Measure causal ESS.")] = False,
    budget: Annotated[float, typer.Option("--budget", help="Estimated seconds, past which it samples.")] = 120.0,
    as_json: AsJson = False,
    plot: Annotated[Path | None, typer.Option("--plot", metavar="FILE", help="Draw it in this file.")] = None,
    overwrite: Overwrite = False,
) -> None:
    """Measure the effective state-size of a run, a matrix or a pretrained language model."""
    if [run, operator, hf].count(None) != 2:
        raise BadInput("give exactly one of RUN_DIR, --operator FILE.npy and --hf MODEL_ID")
    if (hf is None) != (text is None) or (model and not run) or (channels > 1 and not operator):
        raise BadInput("--hf and --text go together; --model goes with RUN_DIR, and --channels with --operator")
    if not all(0 <= limit < math.inf for limit in tolerance or ()) or not budget > 0:
        raise BadInput("--tolerance must be a finite number that is at least 0, and --budget must be above 0")
    if plot:
        from seqbench.report.figures import check_picture_path, save_figure

        check_picture_path(plot, overwrite)

    from seqbench.report import ess_plots, ess_views

    request = ess_views.Request(tolerance or [], budget, causal)
    if run:
        view = ess_views.view_run(run, model, request, to_plot=bool(plot))
    elif operator:
        view = ess_views.view_operator(operator, channels, request)
    else:
        view = ess_views.view_text(str(hf), str(text), request)
    if plot:
        figure = ess_plots.plot_tokens(str(hf), view) if hf else ess_plots.plot_layers(view, causal)
        save_figure(figure, plot)
    emit(json.dumps(view.json(), allow_nan=False) if as_json else view.text())
