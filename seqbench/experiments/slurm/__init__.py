"""Runs on a Slurm cluster. `pool.py` leads, and the other modules each serve one side of it."""
