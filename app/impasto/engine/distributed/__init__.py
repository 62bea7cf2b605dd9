"""One run on several GPUs. Rank 0 runs the one loop, and the other ranks do as it orders.

Some builds of torch have no torch.distributed, so a run on one GPU imports only `alone`.
"""
