import re
import time
from functools import cache

import numpy as np
import pytest
from scipy import ndimage, stats
from scipy.spatial import KDTree
from scipy.spatial.distance import cdist
from sklearn.metrics import f1_score

from seqbench_generators import paths, raster
from seqbench_generators.rng import streams
from seqbench_generators.tasks.pathfinder import Pathfinder
from tests.generators.pathfinder_solver import labels_of, read, solve


def make(preset="mini", **params):
    return Pathfinder(preset=preset, **{**Pathfinder.presets[preset].params, **params})


CASES = {
    "mini": (make(), 300),
    "128": (make("128"), 60),
    "256": (make("256"), 40),
    "512": (make("512"), 12),
}
UNUSUAL = {
    "odd size": ("mini", {"size": 45, "main_dashes": 7, "distractor_dashes": 3}),
    "no distractors": ("128", {"size": 101, "distractors": 0}),
    "crowded": ("128", {"size": 111, "distractors": 200, "distractor_dashes": 2}),
    "sharp turns": ("256", {"size": 151, "continuity": 1, "margin_spread": 3}),
    "big discs": ("256", {"size": 199, "main_dashes": 7, "dash_length": 14.5, "margin": 1.75, "disc_radius": 9.3}),
    "discs off their dashes": ("256", {"size": 173, "main_dashes": 6, "margin": 6.5, "disc_radius": 2}),
}


@cache
def sample(case):
    """A task, its rows, and what the solver sees in each."""
    task, count = CASES[case] if case in CASES else (make(UNUSUAL[case][0], **UNUSUAL[case][1]), 12)
    inputs, targets = task.batch("test", count=count)
    return task, inputs, targets, [read(task, row) for row in inputs]


def turns_of(joints):
    """The angle between each link of a path and the next."""
    links = np.diff(joints @ [1, 1j], axis=-1)
    return np.angle(links[..., 1:] / links[..., :-1])


def lay_out_mains(geometry, dashes, continuity, count):
    mains, shapes = np.empty((count, 2, dashes + 1, 2)), np.empty((2 * dashes + 4, 5))
    for rng, pair in zip(streams("test", np.arange(count)), mains, strict=True):
        assert paths.place_mains(rng, geometry, paths.turn_table(continuity), pair, shapes, 10_000)
    return mains


every_case = pytest.mark.parametrize("case", [*CASES, *UNUSUAL])


@every_case
def test_labels_follow_from_the_pixels(case):
    task, inputs, targets, readings = sample(case)
    assert inputs.dtype == targets.dtype == np.uint8
    assert inputs.shape[1:] == targets.shape[1:] == (task.size**2,)
    np.testing.assert_array_equal([labels_of(task, reading) for reading in readings], targets)
    assert inputs[targets > 0].min() >= 15


def test_the_solver_notices_a_missing_dash():
    task, inputs, targets, _ = sample("256")
    dashes, _ = ndimage.label(targets[0].reshape(task.size, task.size))
    with pytest.raises(AssertionError):
        solve(task, np.where(dashes.ravel() == 5, 0, inputs[0]))


@every_case
def test_paths_keep_their_margin_and_never_touch(case):
    task, inputs, _, readings = sample(case)
    for row, reading in zip(inputs[:40], readings, strict=False):
        blobs, _ = ndimage.label(row.reshape(task.size, task.size), np.ones((3, 3)))
        found = reading.mains + reading.distractors
        pixels = [np.argwhere(path.ink) for path in found]
        owned = [set(blobs[*np.vstack([ink, p.discs.astype(int)]).T]) for ink, p in zip(pixels, found, strict=True)]
        assert sum(map(len, owned)) == len(set.union(*owned)) == blobs.max()
        owner = np.repeat(np.arange(len(found)), [len(ink) for ink in pixels])
        reach = reading.margin - 1.07  # A pixel's samples are up to 0.53 from its middle.
        one, other = KDTree(np.vstack(pixels)).query_pairs(reach, output_type="ndarray").T
        assert (owner[one] == owner[other]).all()


@every_case
def test_a_distractors_disc_keeps_away_from_the_main_paths(case):
    task, _, _, readings = sample(case)
    for reading in readings:
        discs = np.reshape([path.discs for path in reading.distractors], (-1, 2))
        for main in reading.mains:
            # Were there a disc on this end, a whole gap would still lie between the two. The slack is for
            # its move to the middle of a pixel and for the solver's error.
            assert (cdist(discs, main.joints[[0, -1]]) > 2 * (task.disc_radius + reading.margin) - 1.5).all()
            assert (cdist(discs, np.argwhere(main.ink) + 0.5) > task.disc_radius + reading.margin - 0.54).all()


@pytest.mark.parametrize(("case", "bright", "span"), [("128", 0.051, 76), ("256", 0.036, 195), ("512", 0.061, 390)])
def test_pictures_match_the_authors_statistics(case, bright, span):
    task, inputs, _, readings = sample(case)
    spans = [np.linalg.norm(path.joints[0] - path.joints[-1]) for reading in readings for path in reading.mains]
    assert (inputs > 127).mean() == pytest.approx(bright, rel=0.25)
    assert np.mean(spans) == pytest.approx(span, rel=0.25)
    assert 0.85 * task.distractors < np.mean([len(reading.distractors) for reading in readings]) <= task.distractors


def test_distractors_without_room_are_dropped():
    assert all(10 < len(reading.distractors) < 100 for reading in sample("crowded")[3])


def test_each_row_draws_its_margin():
    assert {reading.margin for reading in sample("128")[3]} == {2, 3}
    assert {reading.margin for reading in sample("256")[3]} == {4}


def test_the_coin_is_fair():
    connected = make(distractors=0).batch("train", count=10_000)[1].max(1) == 2
    assert stats.binomtest(int(connected.sum()), len(connected)).pvalue > 0.001


def test_the_coin_owes_nothing_to_the_geometry_or_its_retries():
    def coins(task):
        inputs, targets = np.zeros((2, 100, task.size**2), np.uint8)
        task.fill(streams("same", np.arange(100)), inputs, targets)
        return targets.max(1)

    cramped, roomy = make(), make(size=99, main_dashes=3, margin_spread=1, seed_distance=9)
    assert set(coins(cramped)) == {1, 2}
    np.testing.assert_array_equal(coins(cramped), coins(roomy))


def test_counting_does_not_reveal_the_coin():
    _, inputs, targets, readings = sample("mini")
    features = {1: [], 2: []}
    for row, labels, reading in zip(inputs, targets, readings, strict=True):
        spans = [np.linalg.norm(path.joints[0] - path.joints[-1]) for path in reading.mains]
        features[labels.max()].append([len(reading.distractors), sum(spans), row.sum(), np.count_nonzero(labels)])
    assert stats.ttest_ind(features[1], features[2]).pvalue.min() > 0.001


@pytest.mark.parametrize("continuity", [1.5, 2.2, 7.0])
def test_free_turns_have_the_squared_cosine_density(continuity):
    wide_open = paths.Geometry(2048, 5.0, 1.0, 2.0, 2.0, 200.0)
    turns = turns_of(lay_out_mains(wide_open, 4, continuity, 2000)).ravel()
    grid = np.linspace(-np.pi, np.pi, 100_001)
    mass = np.cumsum(np.cos(np.minimum(continuity * abs(grid), np.pi / 2)) ** 2)
    assert stats.kstest(turns, lambda turn: np.interp(turn, grid, mass / mass[-1])).pvalue > 0.001


def test_main_paths_obey_their_geometry_even_when_they_coil():
    size, length, width, margin, seed_distance = 70, 4.0, 1.5, 3.0, 12.0
    mains = lay_out_mains(paths.Geometry(size, length, width, margin, 2.0, seed_distance), 16, 1.0, 100)
    np.testing.assert_allclose(np.linalg.norm(np.diff(mains, axis=2), axis=-1), length + 2 * margin)
    np.testing.assert_allclose(np.linalg.norm(mains[:, 0, 0] - mains[:, 1, 0], axis=-1), seed_distance)
    assert abs(mains[:, 0, 0] - size / 2).max() <= size / 2 - 2 * seed_distance
    assert abs(mains - size / 2).max() <= (size - width) / 2

    link = np.repeat(np.r_[0:16, 20:36], 11)  # The jump keeps the two paths from counting as neighbours.
    strangers = abs(link[:, None] - link) > 1
    points = np.linspace(mains[:, :, :-1], mains[:, :, 1:], 11, axis=3).reshape(len(mains), -1, 2)
    assert width + margin <= min(cdist(pair, pair)[strangers].min() for pair in points) < width + margin + 0.1


@pytest.mark.parametrize("degrees", [0, 17, 45, 90, 200])
def test_a_dash_is_its_rectangle_sampled_sixteen_times_a_pixel(degrees):
    heading, middle = np.exp(1j * np.radians(degrees)), 10.3 + 9.55j
    joints = (middle + heading * np.array([-7, 7])).view(float).reshape(2, 2)
    image, labels = np.zeros((2, 20, 20), np.uint8)
    raster.draw_dashes(image, labels, joints, 9.0, 2.5, 2)

    fine = (np.arange(80) + 0.5) / 4
    local = (fine + 1j * fine[:, None] - middle) / heading
    share = ((abs(local.real) <= 4.5) & (abs(local.imag) <= 1.25)).reshape(20, 4, 20, 4).mean((1, 3))
    np.testing.assert_array_equal(image, np.floor(255 * share))
    np.testing.assert_array_equal(labels, 2 * (share > 0))


def test_the_floor_is_what_a_good_fixed_guess_scores():
    task = make()
    fit, targets = task.batch("train", count=2000)[1], task.batch("test", count=500)[1]
    guess = np.zeros(task.length, np.uint8)
    guess[np.argsort(-(fit > 0).sum(0))[:100]] = np.repeat([2, 1], [25, 75])
    score = f1_score(targets.ravel(), np.tile(guess, len(targets)), average="macro")
    assert task.floor() == pytest.approx(score, abs=0.01)


@pytest.mark.parametrize("preset", Pathfinder.presets)
def test_presets_pass_the_check_for_room_that_they_skip(preset):
    task = make(preset)
    assert task._has_room(task.size)


@pytest.mark.parametrize(
    ("preset", "key", "value"),
    [
        ("mini", "size", 1),
        ("mini", "size", 27),
        ("256", "size", 128),
        ("512", "size", 256),
        ("128", "main_dashes", 4),
        ("256", "disc_radius", 1.5),
        ("512", "dash_length", 12),
        ("128", "seed_distance", 9),
    ],
)
def test_a_refusal_names_the_value_and_one_that_works(preset, key, value):
    with pytest.raises(ValueError, match=f"{key}={value} ") as refusal:
        make(preset, **{key: value})
    advice = re.search(f"use {key}=([0-9.]+)", str(refusal.value))[1]
    task = make(preset, **{key: float(advice)})
    inputs, targets = task.batch("train")
    np.testing.assert_array_equal(solve(task, inputs[0]), targets[0])


@pytest.mark.parametrize(
    ("params", "message"),
    [
        ({"size": 2049}, "less than or equal to 2048"),
        ({"continuity": 0.5}, "greater than or equal to 1"),
        ({"margin": float("nan")}, "finite"),
        ({"margin": 1.5, "continuity": 1}, "margin=1.5 is too small.*use margin=4.42"),
        ({"main_dashes": 64, "continuity": 50}, "no room.*main_dashes=64.*: lower main_dashes"),
    ],
)
def test_impossible_geometry_is_refused_at_once(params, message):
    make(size=33)  # Compile first.
    start = time.process_time()
    with pytest.raises(ValueError, match=message):
        make("512", **params)
    assert time.process_time() - start < 2
