"""Optimizers that never wait for the device, so that a step can be captured in a graph.

To add one, name it in `settings.schema.OptimizerName`, give it a row in `planning.optimizers`,
write a `Rule` or a `Stepper` here, and list that in `optimizer.CONSTRUCTORS`.

prodigyopt and schedulefree count and sum on the host, which a graph would freeze, and lion-pytorch
and transformers' Adafactor need the rate there. They are the tests' references.
"""
