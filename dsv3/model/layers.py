"""Linear, RMSNorm and the SwiGLU MLP. They hold the weights; a backend does the arithmetic."""

import torch
from torch import Tensor, nn

from dsv3.backends import Backend
from dsv3.model.roles import BIAS, GAIN, MATRIX


class Embedding(nn.Embedding):
    roles = {"weight": MATRIX}


class Linear(nn.Linear):
    roles = {"weight": MATRIX}

    def __init__(self, inputs: int, outputs: int, backend: Backend) -> None:
        super().__init__(inputs, outputs, bias=False)
        self.backend = backend

    def reset_parameters(self) -> None:
        """The whole model is filled at once, by `init_weights`."""

    def forward(self, x: Tensor) -> Tensor:
        return self.backend.linear(x, self.weight)


class FloatLinear(nn.Module):
    """Its product is float32 in any model."""

    roles = {"weight": MATRIX}

    def __init__(self, inputs: int, outputs: int, backend: Backend) -> None:
        super().__init__()
        self.weight, self.backend = nn.Parameter(torch.empty(outputs, inputs)), backend

    def forward(self, x: Tensor) -> Tensor:
        return self.backend.float_linear(x.flatten(0, -2), self.weight).unflatten(0, x.shape[:-1])


class LayerNorm(nn.LayerNorm):
    roles = {"weight": GAIN, "bias": BIAS}


class RMSNorm(nn.Module):
    roles = {"weight": GAIN}

    def __init__(self, width: int, eps: float, backend: Backend) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(width))
        self.eps, self.backend = eps, backend

    def forward(self, x: Tensor) -> Tensor:
        return self.normalize(x, self.weight)

    def normalize(self, x: Tensor, weight: Tensor) -> Tensor:
        return self.backend.rms_norm(x, weight, self.eps)


class MLP(nn.Module):
    """The FFN of the leading dense layers, and of the shared experts."""

    def __init__(self, hidden: int, width: int, backend: Backend) -> None:
        super().__init__()
        self.gate_proj = Linear(hidden, width, backend)
        self.up_proj = Linear(hidden, width, backend)
        self.down_proj = Linear(width, hidden, backend)
        self.backend = backend

    def fan_out(self, x: Tensor) -> Tensor:
        """Tensor parallelism replaces this."""
        return x

    def forward(self, x: Tensor) -> Tensor:
        x = self.fan_out(x)
        return self.down_proj(self.activation(self.gate_proj(x), self.up_proj(x)))

    def activation(self, gate: Tensor, up: Tensor) -> Tensor:
        return self.backend.swiglu(gate, up)
