"""Compares the speed of two torch environments on one machine.

Timings from separate runs differ by the machine's load. So `experiment` keeps fresh `worker`
processes of both sides alive together, and has them take turns at short blocks of steps. `compare`
chooses the workloads, runs the experiment and makes the record, for `ampsuite ab` and for the
matrix. The statistics are in `common.paired_timing`.
"""
