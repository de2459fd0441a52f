"""`seqbench compare`: which models meet, how many seeds they get, and what is shown."""
