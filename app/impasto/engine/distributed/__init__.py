"""One run on several GPUs. Rank 0 runs the one loop, and the other ranks do as it orders."""
