"""The trained weights. They are our own, since a step with them must be capturable."""
