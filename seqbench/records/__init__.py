"""What is stored about a run: its spec and identity, its result, a suite's verdict and the folder. No torch."""
