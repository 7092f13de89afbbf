"""Check your own expert kernel against the reference: its output and every gradient.

    python examples/check_kernel.py

Put your kernel in `my_experts`. The oracle is our plain PyTorch twin, in float64.
"""

import sys

import torch
import torch.nn.functional as F
from torch import Tensor

import dsv3
from dsv3_kernels import twins

DEVICE, DTYPE = "cpu", torch.float32
LIMIT = {torch.float32: 1e-5, torch.float16: 5e-3, torch.bfloat16: 4e-2}[DTYPE]
TOKENS = 37  # No multiple of any tile.


def my_experts(x: Tensor, weights: Tensor, ids: Tensor, *stacks: Tensor) -> Tensor:
    """x [T, D]; weights and ids [T, K]; gate and up [E, I, D], down [E, D, I] -> [T, D]."""
    gate, up, down = (stack[ids] for stack in stacks)
    hidden = F.silu(torch.einsum("td,tkid->tki", x, gate)) * torch.einsum("td,tkid->tki", x, up)
    return torch.einsum("tki,tkdi->td", hidden * weights[..., None], down)


def main() -> int:
    torch.manual_seed(0)
    config = dsv3.Config.load("tiny")
    e, d, i = config.n_routed_experts, config.hidden_size, config.moe_intermediate_size
    logits = torch.randn(TOKENS, e, device=DEVICE)
    weights, routed = twins.route(logits, None, top_k=config.num_experts_per_tok)
    inputs = {"x": torch.randn(TOKENS, d), "weights": weights}
    for name, shape in {"gate": (e, i, d), "up": (e, i, d), "down": (e, d, i)}.items():
        inputs[name] = torch.randn(shape) / shape[-1] ** 0.5
    # Rounded to DTYPE first, so that both sides start from the same numbers.
    exact = [tensor.to(DEVICE, DTYPE).double().requires_grad_() for tensor in inputs.values()]
    upstream = torch.randn(d, TOKENS).to(DEVICE, DTYPE).T  # Strided, as gradients often are.

    first = torch.arange(config.num_experts_per_tok, device=DEVICE).expand(TOKENS, -1)
    worst = 0.0
    for case, ids in {"as routed": routed, "most experts empty": first}.items():
        out = twins.experts(*exact[:2], ids, *exact[2:])
        wanted = out, *torch.autograd.grad(out, exact, upstream.double())
        mine = [tensor.detach().to(DTYPE).requires_grad_() for tensor in exact]
        out = my_experts(*mine[:2], ids, *mine[2:])
        found = out, *torch.autograd.grad(out, mine, upstream)
        names = "output", *(f"gradient of {name}" for name in inputs)
        for name, a, b in zip(names, found, wanted, strict=True):
            error = ((a - b).abs().max() / b.abs().max()).nan_to_num(torch.inf).item()
            print(f"{case:20}{name:24}{error:.1e}  {'ok' if error <= LIMIT else 'WRONG'}")
            worst = max(worst, error)
    return int(worst > LIMIT)


if __name__ == "__main__":
    sys.exit(main())
