"""Reads a Pathfinder picture from its pixels and the task's parameters, sharing no code with the generator.

Discs are found by their shape and lifted off. What remains is dashes, each with a middle and a direction,
which point to where its two joints must be. Dashes that point to the same joint are on the same path.
Nothing is guessed: a picture that can be read in two ways, or breaks the task's rules, is an AssertionError.
"""

from dataclasses import dataclass
from functools import cache

import numpy as np
from scipy import ndimage
from scipy.spatial.distance import cdist

from seqbench_generators.rng import Array
from seqbench_generators.tasks.pathfinder import Pathfinder


@dataclass
class Path:
    joints: Array  # [dashes + 1, yx], from either end
    discs: Array  # [0, 1 or 2, yx]
    ink: Array  # [size, size], true where one of its dashes shows


@dataclass
class Reading:
    margin: float
    mains: list[Path]
    distractors: list[Path]


def solve(task: Pathfinder, image_row: Array) -> Array:
    return labels_of(task, read(task, image_row))


def labels_of(task: Pathfinder, reading: Reading) -> Array:
    labels = np.zeros((task.size, task.size), np.uint8)
    for path in reading.mains:
        labels[path.ink] = 2 if len(path.discs) == 2 else 1
    return labels.ravel()


def read(task: Pathfinder, image_row: Array) -> Reading:
    image = image_row.reshape(task.size, task.size).astype(np.int16)
    discs, ink = _lift_discs(image, task.disc_radius)
    pieces, count = ndimage.label(image > 0)  # Each is a dash, a disc, or a disc on its dash.
    names, middles, axes = _measure(task, ink, pieces, discs)

    # Joint 2d is at one end of dash d, and joint 2d+1 at the other.
    def joints_at(margin: float) -> Array:
        reach = (task.dash_length / 2 + margin) * axes
        return np.stack([middles - reach, middles + reach], axis=1).reshape(-1, 2)

    margins = task.margin + np.arange(task.margin_spread + 1)
    margin = min(margins, key=lambda margin: np.median(_apart(joints_at(margin)).min(1)))
    joints = joints_at(margin)
    # One joint's two estimates should coincide, and different joints be a width and a margin apart or more.
    tolerance = (task.dash_width + max(margin, 2.5)) / 2
    meets = _apart(joints) < tolerance
    assert meets.sum(1).max() == 1, "a path forks"
    holders = cdist(discs, joints).argmin(1)
    assert (np.linalg.norm(discs - joints[holders], axis=1) < tolerance + 0.71).all(), "a disc is on no path"
    assert not meets[holders].any(), "a disc is in the middle of a path"

    paths, ends = [], set(np.flatnonzero(~meets.any(1)).tolist())
    while ends:
        first = ends.pop()
        exits = [first ^ 1]
        while meets[exits[-1]].any():
            exits.append(int(meets[exits[-1]].argmax()) ^ 1)
        ends.remove(exits[-1])
        own = np.zeros(count + 1, bool)
        own[names[np.array(exits) // 2]] = True
        paths.append(
            Path(joints[[first, *exits]], discs[np.isin(holders, [first, exits[-1]])], own[pieces] & (ink > 0))
        )

    mains = [path for path in paths if len(path.joints) == task.main_dashes + 1]
    distractors = [path for path in paths if len(path.joints) == task.distractor_dashes + 1]
    assert 2 * task.main_dashes + len(distractors) * task.distractor_dashes == len(names), "stray dashes"
    assert len(mains) == 2, f"{len(mains)} main paths"
    assert sum(len(path.discs) for path in mains) == 2, "the main paths do not have two discs between them"
    assert all(len(path.discs) == task.distractor_discs for path in distractors), "a distractor has the wrong discs"
    return Reading(float(margin), mains, distractors)


def _apart(points: Array) -> Array:
    distances = cdist(points, points)
    np.fill_diagonal(distances, np.inf)
    return distances


@cache
def _disc(radius: float) -> Array:
    """A disc on the middle of a pixel, drawn four times too large and averaged down."""
    side = 2 * int(radius + 0.375) + 1
    fine = (np.arange(4 * side) + 0.5) / 4 - side / 2
    inside = fine[:, None] ** 2 + fine**2 <= radius * radius
    return (255 * inside.reshape(side, 4, side, 4).mean((1, 3))).astype(np.int16)


def _lift_discs(image: Array, radius: float) -> tuple[Array, Array]:
    """The middle of every place where the picture is at least as bright as a disc, and the picture less those."""
    disc = _disc(radius)
    half, ink, centres = len(disc) // 2, image.copy(), []
    for y, x in np.argwhere(ndimage.binary_erosion(image == 255, disc == 255)):
        window = np.s_[max(y - half, 0) : y + half + 1, max(x - half, 0) : x + half + 1]
        if image[window].shape == disc.shape and (image[window] >= disc).all():
            ink[window] -= disc
            centres.append((y + 0.5, x + 0.5))
    assert len(centres) >= 2, "fewer than two discs"
    assert ink.min() == 0, "two discs overlap"
    return np.array(centres), ink


def _measure(task: Pathfinder, ink: Array, pieces: Array, discs: Array) -> tuple[Array, Array, Array]:
    """Each dash's number in `pieces`, its middle and the unit vector along it, from its moments."""
    pixels = np.argwhere(ink) + 0.5
    weights = ink[ink > 0] / 255
    names, dash = np.unique(pieces[ink > 0], return_inverse=True)
    areas = np.bincount(dash, weights)
    middles = np.stack([np.bincount(dash, weights * along) for along in pixels.T], axis=1) / areas[:, None]
    y, x = (pixels - middles[dash]).T
    angles = np.arctan2(np.bincount(dash, weights * 2 * x * y), np.bincount(dash, weights * (x * x - y * y))) / 2
    axes = np.stack([np.sin(angles), np.cos(angles)], axis=1)

    # A disc may hide the near tip of its dash, so there the middle is measured from the far tip.
    for disc in discs:
        for d in np.flatnonzero(names == pieces[int(disc[0]), int(disc[1])]):
            away = axes[d] * np.sign((middles[d] - disc) @ axes[d])
            along = (pixels[dash == d] - middles[d]) @ away
            far_tip = np.sqrt(3 * np.average(along**2, weights=weights[dash == d]))  # A bar's variance is length²/12.
            middles[d] += min(0, far_tip - task.dash_length / 2) * away
    return names, middles, axes
