"""Pictures of ESS: an operator with its spectrum, and a text token by token."""

import numpy as np
import torch
from matplotlib.axes import Axes
from matplotlib.colors import LogNorm
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from seqbench.core.errors import BadInput
from seqbench.ess.measure import ESS, spectra
from seqbench.ess.plan import spaced
from seqbench.report.ess_views import View
from seqbench.report.figures import literal, new_figure
from seqbench_baselines.operators.base import Operator

_MOST_LAYERS, _MOST_STEPS, _MOST_VALUES, _MOST_LABELS = 12, 512, 64, 256


def plot_layers(view: View, causal: bool) -> Figure:
    """A row for each layer: one head's T and spectrum, and ESS by position over all that was measured."""
    measured = [(record, ess, op) for record, ess, op in view.layers if ess and op][:_MOST_LAYERS]
    if not measured:
        raise BadInput(f"there is nothing to plot: {view.memory.reason}")
    figure = new_figure(13, 3.4 * len(measured))
    for (record, ess, op), row in zip(measured, figure.subplots(len(measured), 3, squeeze=False), strict=True):
        head = op.head(ess.samples[0], ess.heads[0])
        title = f"{literal(record.mixer)}, layer {record.layer}, {record.direction}\nT of head {ess.heads[0]}"
        _matrix(row[0], head, title)
        _spectrum(row[1], head, ess, causal)
        _by_position(row[2], ess, next(iter(record.by_tolerance)))
    return figure


def _matrix(axes: Axes, head: Operator, title: str) -> None:
    shown = min(head.length, _MOST_STEPS)
    matrix = head.corner(shown)[0, 0].numpy()
    top = float(np.quantile(np.abs(matrix[matrix != 0]), 0.99)) if matrix.any() else 1.0
    image = axes.imshow(matrix, cmap="RdBu_r", vmin=-top, vmax=top, interpolation="nearest")
    axes.figure.colorbar(image, ax=axes)
    part = f", first {shown} steps" if shown < head.length else ""
    axes.set(title=title + part, xlabel="input j", ylabel="output i")


def _spectrum(axes: Axes, head: Operator, ess: ESS, causal: bool) -> None:
    positions = [ess.positions[k] for k in spaced(len(ess.positions), min(len(ess.positions), 128))]
    rows = [row[row > 0][:_MOST_VALUES] for block in spectra(head, positions, ess.method, causal) for row in block]
    values = torch.nn.utils.rnn.pad_sequence([*rows, torch.zeros(1).double()]).numpy()[:, :-1]
    top = values.max() or 1.0
    half = (positions[-1] - positions[0]) / max(1, 2 * len(positions) - 2) or 0.5
    extent = (positions[0] - half, positions[-1] + half, 0.5, len(values) + 0.5)
    norm = LogNorm(top * 1e-6, top)
    image = axes.imshow(values, norm=norm, origin="lower", aspect="auto", extent=extent, interpolation="nearest")
    axes.figure.colorbar(image, ax=axes)
    axes.yaxis.set_major_locator(MaxNLocator(integer=True))
    block = "C_i" if causal else "T[i:, :i]"
    axes.set(title=f"singular values of its {block}", xlabel="position i", ylabel="k-th largest")


def _by_position(axes: Axes, ess: ESS, tolerance: str) -> None:
    marker = "." if len(ess.positions) <= 32 else ""
    entropy = ess.entropy.flatten(0, 1)
    axes.fill_between(ess.positions, entropy.amin(0), entropy.amax(0), alpha=0.2, linewidth=0)
    axes.plot(ess.positions, entropy.mean(0), marker=marker, label="entropy (mean and range)")
    axes.plot(ess.positions, ess.tolerance[0].mean((0, 1)), marker=marker, label=f"tolerance {tolerance}")
    axes.set_ylim(0, 1.5 * max(1.0, float(ess.tolerance[0].mean((0, 1)).max()), float(entropy.max())))
    above = f" (up to {ess.tss.max():,.0f})" if ess.tss.max() > axes.get_ylim()[1] else ""
    axes.plot(ess.positions, ess.tss, "--", color="gray", linewidth=1, label=f"TSS{above}")
    axes.set(title="ESS" if ess.complete else "ESS, sampled", xlabel="position i")
    axes.legend(fontsize=8, loc="upper right")


def plot_tokens(title: str, view: View) -> Figure:
    tokens, totals = view.tokens, view.by_token
    figure = new_figure(min(40, max(7, 0.16 * len(tokens) + 1)), 5.5)
    figure.suptitle(literal(title))
    panels = figure.subplots(len(totals), sharex=True, squeeze=False)[:, 0]
    for axes, (name, values) in zip(panels, totals.items(), strict=True):
        axes.plot(values, marker=".")
        axes.set(ylabel=name, ylim=(0, None), xlim=(-1, len(tokens)))
        axes.grid(axis="x", alpha=0.2)
    ticks = spaced(len(tokens), min(len(tokens), _MOST_LABELS))
    labels = [literal(repr(tokens[k])[1:-1].strip() or "␣") for k in ticks]
    panels[-1].set_xticks(ticks, labels, rotation=90, fontsize=8)
    return figure
