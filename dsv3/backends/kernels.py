"""The `triton` backend. Dense matmuls and attention stay with torch's own kernels."""

import torch
from torch import Tensor

from dsv3.backends.fast import TorchBackend
from dsv3.backends.sinks import sink_of
from dsv3_kernels import ops


class TritonBackend(TorchBackend):
    name = "triton"
    route = staticmethod(ops.route)
    sort = staticmethod(ops.sort)
    gather = staticmethod(ops.gather)
    combine = staticmethod(ops.combine)
    rms_norm = staticmethod(ops.rms_norm)
    swiglu = staticmethod(ops.swiglu)
    rotate = staticmethod(ops.rotate)
    attend_latent = staticmethod(ops.attend_latent)

    def supports(self, device: torch.device) -> bool:
        return ops.supports(device)

    def _experts(
        self,
        x: Tensor,
        weights: Tensor,
        experts: Tensor,
        gate: Tensor,
        up: Tensor,
        down: Tensor,
        pairs: int | None,
    ) -> Tensor:
        sinks = sink_of(gate), sink_of(up), sink_of(down)
        return ops.experts(x, weights, experts, gate, up, down, size=pairs, sinks=sinks)
