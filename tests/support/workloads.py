"""Workloads for the planner."""

from impasto.models.specs import family_spec
from impasto.planning.footprint import Workload


def work_for(family, **changes):
    usual = {"pixels": 1024**2, "batch_size": 1, "rank": 16, "batches": 1500}
    return Workload(spec=family_spec(family), **usual | changes)
