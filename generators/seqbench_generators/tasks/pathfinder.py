"""Pathfinder with a label at every pixel (Linsley et al., 2018; Gupta et al., 2022).

Two long paths of dashes lie among short ones. One disc marks the start of a long path, and another the
end of the same one or of the other. Every short path has a disc too, so counting discs reveals nothing.
"""

import math
from typing import ClassVar, Self

import numpy as np
from pydantic import Field, model_validator

from seqbench_generators import exact
from seqbench_generators.facts import Facts
from seqbench_generators.floors import macro_f1_floor
from seqbench_generators.jit import kernel
from seqbench_generators.paths import Geometry, place_distractors, place_mains, shape_count, turn_table
from seqbench_generators.raster import disc_stamp, draw_dashes, draw_disc
from seqbench_generators.rng import Array, below, streams
from seqbench_generators.scoring import MacroF1, Scoring
from seqbench_generators.task import MAX_LENGTH, Column, Preset, Presets, Rows, Task, integers

BACKGROUND, MAIN, CONNECTED = range(3)

_MAX_SIZE = math.isqrt(MAX_LENGTH)
# A geometry is accepted if its main paths fit 16 times running within 1,000 tries each. A row may take a
# thousand times as many, so one that passed by luck, at 1 in 10,000, still fails only e^-100 of its rows.
_PROBES, _PROBE_TRIES, _ROW_TRIES = 16, 1000, 1_000_000

# fmt: off
_COLUMNS = ("size", "main_dashes", "distractor_dashes", "distractors", "dash_length", "dash_width",
            "margin", "margin_spread", "disc_radius", "seed_distance", "continuity")
_GEOMETRIES = {
    32:  ( 5, 2,  6,  3, 1,   1.5, 0, 1.5, 6.5, 1.5),
    128: (14, 4, 16,  5, 1.5, 2,   1, 2.1, 22,  1.8),
    256: (16, 5, 16,  8, 2,   4,   0, 4.2, 27,  2.2),
    512: (12, 4, 18, 22, 6,   7,   0, 9,   40,  2.5),
}
# fmt: on


def _params(size: int) -> dict[str, float]:
    return dict(zip(_COLUMNS, (size, *_GEOMETRIES[size]), strict=True))


def _published(size: int, version: str = "") -> Preset:
    return Preset(_params(size), Rows(96_000, 2000, 2000), f"pathfinder-{size}{version}")


class Pathfinder(Task):
    """Trace the two long dashed paths, and tell whether one has a disc at both ends."""

    name = "pathfinder"
    scoring: ClassVar[type[Scoring]] = MacroF1
    first_defaults = ("margin_spread",)
    causal = False
    distractor_discs: ClassVar[bool] = True
    presets: ClassVar[Presets] = {
        "mini": Preset(_params(32), Rows(20_000, 64, 256), "mini-pathfinder"),
        "128": _published(128),
        "256": _published(256),
        "paper": _published(256),
        "512": _published(512),
        "128-v2": _published(128, "-v2"),
        "paper-v2": _published(256, "-v2"),
        "512-v2": _published(512, "-v2"),
    }

    size: int = Field(ge=1, le=_MAX_SIZE)
    """The side of the picture. It and all lengths below are in pixels, and none scales with another."""
    main_dashes: int = Field(ge=3, le=64)
    distractor_dashes: int = Field(ge=2)
    distractors: int = Field(ge=0, le=256)
    """At most this many: one that finds no room is dropped."""
    dash_length: float = Field(gt=0, le=_MAX_SIZE)
    dash_width: float = Field(ge=1, le=_MAX_SIZE)
    margin: float = Field(ge=1.5, le=_MAX_SIZE)
    """The least distance between paths, and half the gap between the dashes of one."""
    margin_spread: int = Field(default=0, ge=0, le=8)
    """Each row widens its margin by a uniform whole number from 0 to this."""
    disc_radius: float = Field(gt=0, le=_MAX_SIZE)
    seed_distance: float = Field(gt=0, le=_MAX_SIZE)
    """Between the starts of the main paths. The first starts at least twice as far from the border."""
    continuity: float = Field(ge=1, le=100)
    """Higher is straighter: no turn is sharper than 90°/continuity."""

    @model_validator(mode="after")
    def _legible(self) -> Self:
        cos, sin = getattr(exact.cos_sin, "py_func", exact.cos_sin)(0.125 / self.continuity)  # Half the sharpest turn.
        hidden = max(0.0, self.disc_radius - self.margin)
        ends_apart = 2 * (self.disc_radius + self.margin + self.margin_spread)
        for key, least, reason in (
            ("main_dashes", self.distractor_dashes + 1, "main paths must be longer than distractor_dashes"),
            ("disc_radius", self.dash_width / 2 + 1, "a disc must stand out from dash_width"),
            ("dash_length", 2 * self.dash_width + 1 + hidden, "a dash must show its direction, even next to a disc"),
            ("margin", (1 + self.dash_width / 2 * sin) / cos, "dashes must stay 2 pixels apart in the sharpest turn"),
            ("seed_distance", ends_apart, "the discs at the two starts must be a gap apart"),
        ):
            if getattr(self, key) < least:
                enough = math.ceil(100 * least) / 100
                raise ValueError(
                    f"{key}={getattr(self, key):g} is too small, as {reason}: use {key}={enough:g} or more"
                )
        return self

    @model_validator(mode="after")
    def _fits(self) -> Self:
        # The presets are known to fit, which spares merely listing them the compiler.
        if any(self.keyed_params == preset.params for preset in self.presets.values()) or self._has_room(self.size):
            return self
        size = max(self.size, math.ceil(4 * self.seed_distance))
        while size <= _MAX_SIZE and not self._has_room(size):
            size += 1 + size // 8
        larger = f"use size={size}, or " if size <= _MAX_SIZE else ""
        raise ValueError(
            f"size={self.size} has no room for two paths of main_dashes={self.main_dashes} that start "
            f"2·seed_distance={2 * self.seed_distance:g} from the border: "
            f"{larger}lower main_dashes, dash_length, margin or seed_distance"
        )

    def _has_room(self, size: int) -> bool:
        if size < 4 * self.seed_distance:
            return False
        widest = self._geometries()[-1]._replace(size=size)
        mains, turns = np.empty((2, self.main_dashes + 1, 2)), turn_table(self.continuity)
        shapes = np.empty((shape_count(mains), 5))
        probes = streams("room", np.arange(_PROBES))
        return all(place_mains(rng, widest, turns, mains, shapes, _PROBE_TRIES) for rng in probes)

    def _geometries(self) -> list[Geometry]:
        """One for each margin that a row may have."""
        return [
            Geometry(self.size, self.dash_length, self.dash_width, margin, self.disc_radius, self.seed_distance)
            for margin in (self.margin + extra for extra in range(self.margin_spread + 1))
        ]

    @property
    def input_column(self) -> Column:
        return integers(self.size**2, 0, 255)

    @property
    def target_column(self) -> Column:
        return integers(self.size**2, BACKGROUND, CONNECTED)

    @property
    def outputs(self) -> int:
        return 3

    def floor(self) -> float:
        # Distractors come last and change no label, but take most of the time.
        return macro_f1_floor(self.model_copy(update={"distractors": 0}))

    def facts(self, inputs: Array, targets: Array) -> Facts:
        return {"label": targets.astype(str)}

    def fill(self, rngs: Array, inputs: Array, targets: Array) -> None:
        square = (len(rngs), self.size, self.size)
        mains = np.empty((2, self.main_dashes + 1, 2))
        distractors = np.empty((self.distractors, self.distractor_dashes + 1, 2))
        narrowest, turns = self._geometries()[0], turn_table(self.continuity)
        _fill(
            rngs,
            inputs.reshape(square),
            targets.reshape(square),
            narrowest,
            self.margin_spread,
            turns,
            mains,
            distractors,
            self.distractor_discs,
        )


@kernel
def _fill(
    rngs: Array,
    images: Array,
    labels: Array,
    base: Geometry,
    spread: int,
    turns: Array,
    mains: Array,
    others: Array,
    discs: bool,
) -> None:
    shapes, stamp = np.empty((shape_count(mains) + shape_count(others), 5)), disc_stamp(base.disc_radius)
    for b in range(len(rngs)):
        rng, image = rngs[b], images[b]
        # Drawn once, before any retry, and never shown to the layout: a fair coin whatever the geometry.
        marked_start, marked_end = below(rng, 2), below(rng, 2)
        margin = base.margin + below(rng, spread + 1)
        g = Geometry(base.size, base.dash_length, base.dash_width, margin, base.disc_radius, base.seed_distance)

        if not place_mains(rng, g, turns, mains, shapes, _ROW_TRIES):
            raise ValueError("the main paths found no room: raise size or lower main_dashes")
        draw_disc(image, stamp, mains[marked_start, 0])
        draw_disc(image, stamp, mains[marked_end, -1])
        for i in range(2):
            label = CONNECTED if i == marked_start == marked_end else MAIN
            draw_dashes(image, labels[b], mains[i], g.dash_length, g.dash_width, label)

        for i in range(place_distractors(rng, g, turns, others, shapes, shape_count(mains))):
            if discs:
                draw_disc(image, stamp, others[i, -below(rng, 2)])  # Its first joint or its last.
            draw_dashes(image, labels[b], others[i], g.dash_length, g.dash_width, BACKGROUND)
