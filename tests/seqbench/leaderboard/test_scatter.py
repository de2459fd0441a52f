import random
from itertools import combinations

import pytest

from seqbench.leaderboard.scatter import Point, frontier, scatter


def test_entries_crowded_at_one_state_all_get_a_name_and_none_overlap():
    points = [Point(f"a-long-name-{place}", 1237, 0.82 - place / 150) for place in range(24)]
    labels = [dot.label for dot in scatter([*points, Point("none", 128, 0.2), Point("attention", 17000, 0.83)]).dots]
    assert None not in labels
    assert all(abs(one.y - two.y) >= 11 for one, two in combinations(labels[:24], 2) if one.anchor == two.anchor)


@pytest.mark.parametrize("seed", range(20))
def test_the_frontier_is_what_no_other_point_beats(seed):
    draw = random.Random(seed)
    points = [Point(str(n), draw.randrange(5), draw.randrange(6) / 5, draw.random() < 0.2) for n in range(12)]
    unbeaten = {
        p for p in points if not any(q.state <= p.state and q.score >= p.score and q[1:3] != p[1:3] for q in points)
    }
    assert set(frontier(points)) == unbeaten
    assert {dot.point for dot in scatter(points).dots if dot.on_frontier} == unbeaten
