"""The command that measures effective state-size."""

import json
import math
import sys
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

    from seqbench.layers.classes import relocated
    from seqbench.report import ess_views as views
    from seqbench.train.stored import stored_run

    request = views.Request(tolerance or [1e-3], budget, causal)
    if run:
        spec, result = stored_run(run)
        if model or plot or tolerance or causal or not any(part.location for part in spec.model.parts):
            request = request._replace(tolerances=tolerance or spec.train.ess_tolerances)
            view = views.view_run(run, relocated(spec, model), result, request)
        else:
            advice = f"to run your code and measure again, pass --model FILE.py:{spec.model.name}"
            print(f"This is what the run recorded; {advice}", file=sys.stderr)
            view = views.View(result.memory)
    else:
        view = (
            views.view_operator(operator, channels, request)
            if operator
            else views.view_text(str(hf), str(text), request)
        )
    if plot:
        from seqbench.report.ess_plots import plot_layers, plot_tokens

        if not any(layer.ess for layer in view.layers):
            raise BadInput(f"there is nothing to plot: {view.memory.reason}")
        figure = (
            plot_tokens(str(hf), view.measured_tokens(), view.by_token())
            if hf
            else plot_layers(view.layers, request.tolerances[0], causal)
        )
        save_figure(figure, plot)
    emit(json.dumps(view.json(), allow_nan=False) if as_json else view.text())
