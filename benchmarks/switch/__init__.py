"""The benchmarks of the switch: single calls, and whole models."""
