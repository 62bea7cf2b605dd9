"""Update rules for one tensor, and the optimizers that move a whole flat buffer."""

from impasto.engine.optimizers.rules import Rule, rule_for

__all__ = ["Rule", "rule_for"]
