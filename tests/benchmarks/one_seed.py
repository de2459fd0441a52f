"""How often a one-seed verdict is wrong about equal layers, when it and one baseline of twenty are noisy."""

import numpy as np

from seqbench.report.abilities import abilities
from seqbench.report.comparison import HEADLINE, Baselines
from tests.benchmarks.timing import show
from tests.seqbench.report.test_abilities import climbs, verdict_of

GROUPS, BOARDS = {f"l{i}": f"a{i // 2}" for i in range(6)}, 200


def false_share(spread):
    rng, wrong = np.random.default_rng(1), 0

    def layer(seeds, spread):
        return {key: climbs((0.5 + 0.01 * rng.normal(0, spread, seeds)).tolist()) for key in GROUPS}

    for _ in range(BOARDS):
        full = {name: layer(3, spread if name == "dlr" else 1) for name in (*HEADLINE, *map(str, range(17)))}
        rivals = {name: {key: climbs(c.areas[:1]) for key, c in each.items()} for name, each in full.items()}
        found = abilities(verdict_of(layer(1, spread), GROUPS), Baselines(full, rivals))
        wrong += any(each.gap.word != "level with" for ability in found for each in ability.comparisons)
    return wrong / BOARDS


if __name__ == "__main__":
    show("One seed", ["Spread", "Verdicts with a false claim"], ([n, false_share(n)] for n in (1, 3, 8)))
