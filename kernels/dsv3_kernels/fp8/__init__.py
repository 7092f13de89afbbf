"""Block-scaled FP8. `ops` has the Triton side, and `dsv3_kernels.twins.fp8` the same in PyTorch."""
