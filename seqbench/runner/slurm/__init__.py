"""Runs on a Slurm cluster. Start at `pool.py`, which uses the other modules."""
