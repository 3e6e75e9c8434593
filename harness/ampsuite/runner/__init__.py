"""Runs cases under pytest, and writes the run's record.

A *trial* is one scenario in one variant and precision (`loading`). `execute` runs its fixed
function, its fp32 reference and its broken function, each in isolation (`observe`), and `verdicts`
turns the three traces into a verdict.

The plugin has two halves. xdist's workers import torch and run the trials (`collection`). The
controller never imports torch: it gathers the results, has the workloads timed in a process of
their own (`throughput`), and writes the record (`recorder`). `scripts` turns a trial into a
stand-alone script.
"""
