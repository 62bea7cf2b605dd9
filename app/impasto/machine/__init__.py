"""This machine: the probe, the doctor, guided set-up, benchmarks and the cache."""
