import seqbench


class Echo(seqbench.OwnTask):
    seq_len: int = 6
    vocab_size: int = 3

    def sample(self, rng):
        tokens = rng.integers(self.vocab_size, size=self.seq_len)
        return tokens, tokens[[0, *range(self.seq_len - 1)]]
