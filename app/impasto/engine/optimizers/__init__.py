"""Optimizers that never sync with the GPU, so that a step can be captured in a CUDA graph.

To add one, name it in `settings.schema.OptimizerName`, give it a row in `planning.optimizers`,
write a `Rule` or a `Stepper` here, and list that in `optimizer.CONSTRUCTORS`.

prodigyopt and schedulefree count and sum on the CPU, which a graph would freeze, and lion-pytorch,
came-pytorch and transformers' Adafactor need the learning rate there. The tests compare them.
"""
