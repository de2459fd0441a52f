"""What is made of several runs, or follows one: suites, sweeps, workers, Slurm and distillation."""
