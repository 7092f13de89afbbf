"""`make gpu-check`: the `gpu` tests, a training run and the benchmarks on one GPU, in one report.

It needs no network and no install, and runs from the checkout.
"""
