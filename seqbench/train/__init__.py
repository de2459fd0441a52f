"""One run: its batches, the learner, the loop, checkpoints and measurements."""
