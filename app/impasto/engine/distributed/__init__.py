"""One run on several GPUs. Rank 0 runs the training loop, and the others follow its calls."""
