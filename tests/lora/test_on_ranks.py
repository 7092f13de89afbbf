"""LoRA under each kind of layout, beside one eager rank with the same seed."""

import shutil
from functools import partial

import pytest
import torch

from dsv3 import Config, DeepseekV3, Layout, Trainer, generate, load_pretrained, parallelize
from dsv3.checkpoint.adapter.writing import save_adapter
from dsv3.checkpoint.hf.fp8_models import fresh_model
from dsv3.config.lora import Lora
from dsv3.lora.attach import add_lora, excite
from dsv3.parallel.build import build
from dsv3.parallel.parallelize import fill_fresh
from dsv3.torch_private import local
from dsv3.verification.compare import compare
from dsv3.verification.reference import LR, record
from tests.checkpoint.folders import differing, make_fp8, tensors_in
from tests.lora.models import EVERYTHING, TOKENS, adapted, gap, logits
from tests.parallel.layouts import AWKWARD
from tests.ranks import on_ranks

_references = {}


def model_for(targets, fp8, fields, **options):
    config, lora = Config(**AWKWARD | fields), Lora(3, 5, targets)
    if fp8:
        model = fresh_model(config, seed=7, lora=lora, **options)
    else:
        fill_fresh(model := build(config, seed=7, lora=lora, **options))
    excite(model)
    return model


def check_layouts(cases):
    """A case holds a Layout's fields, and perhaps backend, dtype, fp8, targets and model."""
    failures = []
    for case in cases:
        layout = dict(case)
        what = layout.pop("targets", [*EVERYTHING, "eh_proj"]), layout.pop("fp8", False)
        what = *what, layout.pop("model", {})
        if repr(what) not in _references:
            tokens = torch.randint(53, (2, 8, 17), generator=torch.Generator().manual_seed(1))
            _references[repr(what)] = record(model_for(*what, backend="eager"), [*tokens], what[1])
        options = {"backend": layout.pop("backend", "torch")}
        options["dtype"] = getattr(torch, layout.pop("dtype", "float32"))
        model = model_for(*what, layout=Layout(**layout), **options)
        trainer = Trainer(model, lr=LR, micro_batch_size=2, fp8=what[1])
        checks = compare(trainer, _references[repr(what)])
        failures += [f"{case}: {c.kind} {c.name} {c.error:.1e}" for c in checks if not c.ok][:3]
    return failures


def test_layouts_on_two_ranks():
    cases = [
        {"tp": 2},
        {"zero": 3, "ep": 2, "recompute": "selective"},
    ]
    assert on_ranks(2, check_layouts, cases) == [[]] * 2


@pytest.mark.sweep
def test_layouts_on_four_ranks():
    cases = [
        {"etp": 2, "zero": 1, "recompute": "full"},
        {"pp": 2, "tp": 2, "sp": True, "ep": 2, "schedule": "zero-bubble"},
    ]
    assert on_ranks(4, check_layouts, cases) == [[]] * 4


@pytest.mark.slow
@pytest.mark.parametrize(
    "cases",
    [
        [{"tp": 2, "zero": 3, "model": {"tie_word_embeddings": True}}],
        [{"pp": 2, "cp": 2, "ep": 2, "schedule": "dualpipev"}],
        [{"pp": 2, "schedule": "zero-bubble", "targets": ["lm_head", "eh_proj"]}],
        [{"tp": 2, "ep": 2, "zero": 3, "fp8": True}],
        [{"pp": 2, "tp": 2, "schedule": name} for name in ("1f1b", "gpipe", "interleaved")],
        [{"pp": 2, "zero": zero, "targets": ["layers.3.self_attn.o_proj"]} for zero in (0, 1, 3)],
        [{"zero": 0}, {"zero": 1}, {"ep": 4}, {"ep": 2, "etp": 2}, {"tp": 2, "ep": 4, "etp": 1}],
        [{"cp": 2, "tp": 2, "sp": True, "zero": zero} for zero in (1, 3)],
        # In bfloat16 a router's adapter is 0.135 from float32 on one rank already, past the limit.
        [
            {"zero": z, "ep": 2, "dtype": "bfloat16", "targets": ["o_proj", "experts"]}
            for z in (1, 3)
        ],
        [{"zero": 3, "ep": 2, "etp": 2, "recompute": kind} for kind in ("selective", "full")],
        [{"zero": 3, "fp8": True, "targets": ["o_proj"]}, {"ep": 2, "etp": 2, "fp8": True}],
        [{"ep": 4, "fp8": True, "targets": None, "recompute": "selective"}],
        [{"tp": 2, "ep": 2, "backend": "triton"}, {"pp": 2, "ep": 2, "backend": "eager"}],
    ],
)
def test_every_kind_of_layout(cases):
    assert on_ranks(4, check_layouts, cases) == [[]] * 4


def check_compiled(cases, compiler):
    torch.compile = partial(torch.compile, backend=compiler)
    small = {"num_hidden_layers": 2, "first_k_dense_replace": 1, "num_nextn_predict_layers": 0}
    return check_layouts(
        [{"compile": True, "targets": EVERYTHING, "model": small} | c for c in cases]
    )


@pytest.mark.slow
@pytest.mark.parametrize("case", [{"tp": 2}, {"ep": 2, "zero": 3}, {"tp": 2, "fp8": True}])
def test_adapted_layers_trace_whole(case):
    assert on_ranks(2, check_compiled, [case], "aot_eager") == [[]] * 2


@pytest.mark.slow
def test_inductor_compiles_adapted_layers():
    one = {"num_hidden_layers": 1, "first_k_dense_replace": 0, "num_nextn_predict_layers": 0}
    assert on_ranks(1, check_compiled, [{"model": one}], "inductor") == [[]]


def load_and_save(base, adapter, out, layouts):
    """For each layout: the logits' error, and this rank's share of the adapter."""
    whole, results = load_pretrained(base, adapter=adapter), []
    total = sum(p.numel() for p in whole.parameters() if p.requires_grad)
    for number, layout in enumerate(layouts):
        model = load_pretrained(base, adapter=adapter, layout=Layout(**layout))
        save_adapter(model, f"{out}/{number}")
        share = sum(local(p).numel() for p in model.parameters() if p.requires_grad) / total
        results.append([gap(model, whole), share])
        if "tp" in layout:
            assert generate(model, TOKENS, 5).equal(generate(whole, TOKENS, 5))
    with torch.device("meta"):
        later = add_lora(DeepseekV3(whole.config, seed=3), 2, targets=EVERYTHING)
    save_adapter(parallelize(later, Layout(tp=2), device="cpu"), f"{out}/fresh")
    return results


@pytest.mark.sweep
def test_sharded_model_loads_and_saves_the_same_adapter(base, tmp_path):
    save_adapter(adapted(load_pretrained(base), (*EVERYTHING, "eh_proj")), first := tmp_path / "a")
    layouts = [{"tp": 2}, {"zero": 3}, {"pp": 2}]
    results = on_ranks(2, load_and_save, str(base), str(first), str(tmp_path), layouts)
    for tp, zero3, pp in results:
        assert max(tp[0], zero3[0], pp[0]) < 1e-4
        assert tp[1] < 0.9 and zero3[1] < 0.7 and pp[1] < 0.99
    for number in range(len(layouts)):
        assert not differing(tensors_in(tmp_path / str(number)), tensors_in(first))
    fresh = add_lora(DeepseekV3(Config.load(base), seed=3), 2, targets=EVERYTHING)
    save_adapter(fresh, first)
    assert not differing(tensors_in(tmp_path / "fresh"), tensors_in(first))


def load_in_fp8(folder, adapter, layouts):
    options = {"adapter": adapter, "fp8": True, "dtype": torch.float32}
    whole = load_pretrained(folder, **options)
    models = (load_pretrained(folder, layout=Layout(**layout), **options) for layout in layouts)
    return [(logits(m) - logits(whole)).abs().median().item() for m in models]


@pytest.mark.slow
def test_each_rank_reads_an_fp8_folders_own_scales(base, tmp_path):
    """Under ZeRO-3 a rank multiplies by experts of which it stores nothing."""
    make_fp8(folder := shutil.copytree(base, tmp_path / "fp8"), block=(128, 128))
    save_adapter(adapted(load_pretrained(folder), ["o_proj", "experts"]), tmp_path / "adapter")
    layouts = [{"zero": 3}, {"zero": 3, "ep": 2}, {"zero": 3, "tp": 2}]
    errors = on_ranks(4, load_in_fp8, str(folder), str(tmp_path / "adapter"), layouts)
    assert max(map(max, errors)) < 1e-4
