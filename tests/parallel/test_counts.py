"""Bytes that must stay small."""

from dataclasses import replace
from unittest import mock

import torch
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from dsv3 import Config, Layout
from dsv3.backends import get_backend
from dsv3.model.moe import Tokens
from dsv3.model.router import Router
from dsv3.parallel.collectives import AllToAll
from dsv3.parallel.dispatch import AllToAllDispatcher, Route
from dsv3.parallel.mesh import Mesh
from tests.parallel.layouts import awkward_model


def test_dispatch_at_v3s_routing_sends_about_half_of_one_copy_for_each_expert():
    config, backend, sent = Config.load("deepseek-v3"), get_backend("torch"), []
    router, x = Router(config, backend), torch.randn(1, 256, config.hidden_size)
    torch.nn.init.normal_(router.weight, std=0.02)
    router.e_score_correction_bias.zero_()
    _, weights, chosen = router(x)
    mesh = Mesh(Layout(dp=1, etp=1), "cpu")
    mesh.axes["ep_etp"] = replace(mesh.alone, ranks=tuple(range(8)))
    stay = {"launch": lambda _, t: sent.append(t) or t, "settle": lambda _, t: t}
    with mock.patch.multiple(AllToAll, **stay):
        tokens = Tokens(x[0].bfloat16(), weights[0], chosen[0])
        AllToAllDispatcher(tokens, Route(mesh, 32, backend, fp8=False))
    assert 0.45 < sum(t.nbytes for t in sent) / (chosen.numel() * config.hidden_size * 2) < 0.51


class Alive(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.sizes = {}

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        out = func(*args, **kwargs or {})
        for t in tree_leaves(out):
            if isinstance(t, torch.Tensor):
                self.sizes[StorageWeakRef(t.untyped_storage())] = t.untyped_storage().nbytes()
        return out


def test_recomputation_keeps_fewer_bytes_for_backward():
    kept = {}
    for mode in ("none", "selective", "full"):
        model = awkward_model("torch", Layout(recompute=mode))
        with Alive() as alive:
            logits = model(torch.randint(53, (8, 64)))
        kept[mode] = sum(size for storage, size in alive.sizes.items() if not storage.expired())
        assert logits.grad_fn
    assert kept["full"] < 0.3 * kept["none"] < kept["selective"] < 0.8 * kept["none"]
