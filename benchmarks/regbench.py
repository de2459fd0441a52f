"""In-context language learning after RegBench (Akyürek et al., arXiv 2401.12973), which ladder-v2 leaves out."""

import numpy as np

import seqbench

SHORTEST, LONGEST = 2, 12


class RegBench(seqbench.OwnTask):
    """Random walks through a new automaton in each row. The label is the next token, and the last token ends a walk."""

    states: int = 4
    most_edges: int = 4
    seq_len: int = 64
    vocab_size: int = 19

    def sample(self, rng):
        end = self.vocab_size - 1
        counts = rng.integers(1, self.most_edges + 1, self.states)
        letters = [rng.choice(end, count, replace=False) for count in counts]
        onward = rng.integers(self.states, size=(self.states, end))
        tokens = []
        while len(tokens) <= self.seq_len:
            state = 0
            for draw in rng.random(rng.integers(SHORTEST, LONGEST + 1)):
                tokens.append(letters[state][int(draw * counts[state])])
                state = onward[state, tokens[-1]]
            tokens.append(end)
        row = np.array(tokens[: self.seq_len + 1])
        return row[:-1], row[1:]
