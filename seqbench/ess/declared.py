from seqbench.ess.reading import declared_size as declared_size
