"""`seqbench import`: files → tables → chosen columns → a survey of them → rows of numbers in a spool → a folder."""
