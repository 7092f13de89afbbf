"""Check your own expert kernel against the reference: its output and every gradient.

    python examples/check_kernel.py

Put your kernel in `my_experts`. The oracle is the eager backend, in float64.
"""

import sys

import torch
import torch.nn.functional as F
from torch import Tensor

import dsv3

DEVICE, DTYPE, LIMIT = "cpu", torch.float32, 1e-5
TOKENS = 37  # No multiple of any tile.


def my_experts(x: Tensor, weights: Tensor, ids: Tensor, *stacks: Tensor) -> Tensor:
    """x [T, D]; weights and ids [T, K]; gate and up [E, I, D], down [E, D, I] -> [T, D]."""
    gate, up, down = (stack[ids] for stack in stacks)
    hidden = F.silu(torch.einsum("td,tkid->tki", x, gate)) * torch.einsum("td,tkid->tki", x, up)
    return torch.einsum("tki,tkdi->td", hidden * weights[..., None], down)


def main() -> int:
    torch.manual_seed(0)
    config = dsv3.Config.load("tiny")
    model = dsv3.DeepseekV3(config, backend="eager", seed=0).to(DEVICE, DTYPE).double()
    moe = model.get_submodule(f"model.layers.{config.first_k_dense_replace}.mlp")
    x = torch.randn(TOKENS, config.hidden_size).to(DEVICE, DTYPE).double().requires_grad_()
    routing = moe.gate(x[None])
    weights = routing.weights[0].detach().double().requires_grad_()
    inputs = {"x": x, "weights": weights, **dict(moe.experts.named_parameters())}
    upstream = torch.randn_like(x.T.contiguous()).T  # Strided, as gradients often are.

    first = torch.arange(config.num_experts_per_tok, device=DEVICE).expand(TOKENS, -1)
    worst = 0.0
    for case, ids in {"as routed": routing.experts[0], "most experts empty": first}.items():
        out = moe.experts(x, weights, ids, None)
        wanted = out, *torch.autograd.grad(out, list(inputs.values()), upstream)
        mine = [tensor.detach().to(DTYPE).requires_grad_() for tensor in inputs.values()]
        out = my_experts(*mine[:2], ids, *mine[2:])
        found = out, *torch.autograd.grad(out, mine, upstream.to(DTYPE))
        names = "output", *(f"gradient of {name}" for name in inputs)
        for name, a, b in zip(names, found, wanted, strict=True):
            error = ((a - b).abs().max() / b.abs().max()).nan_to_num(torch.inf).item()
            print(f"{case:20}{name:24}{error:.1e}  {'ok' if error <= LIMIT else 'WRONG'}")
            worst = max(worst, error)
    return int(worst > LIMIT)


if __name__ == "__main__":
    sys.exit(main())
