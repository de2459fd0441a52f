from seqbench.data.manifest import rung_folders as rung_folders
