"""Every private name of torch that the package uses. Look here first when torch is upgraded."""

from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack
from contextvars import copy_context
from datetime import timedelta
from functools import cache, partial
from itertools import accumulate
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch

import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor
from torch.nn.attention import SDPBackend
from torch.nn.attention.bias import causal_lower_right
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import _register_namedtuple
from torch.utils._pytree import tree_leaves as tree_leaves
from torch.utils._pytree import tree_map_only as tree_map_only

# The functional collectives return at once, are waited for by tensor, and can be compiled.
functional_collectives = torch.ops._c10d_functional
register_namedtuple = _register_namedtuple
assert_on_device = torch._assert_async
foreach_copy = torch._foreach_copy_
foreach_mul = torch._foreach_mul_
foreach_norm = torch._foreach_norm
# Renamed after torch 2.11, and the old names now warn.
all_gather = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
reduce_scatter = getattr(dist, "reduce_scatter_single", None) or dist.reduce_scatter_tensor


def default_timeout() -> timedelta | None:
    """The timeout given to `init_process_group`, which new groups don't inherit."""
    world = dist.group.WORLD
    assert world is not None
    backend = world._get_backend(world._device_types[0])
    return getattr(getattr(backend, "options", None), "_timeout", None)


def single_threaded_gloo() -> AbstractContextManager:
    """Gloo groups made inside have one worker thread, where torch would start two.

    Each worker assigns the name of its last collective to one string, without a lock. The name of
    the functional all-gather is long enough to live on the heap, which two workers then corrupt.
    """

    class Gloo(dist.ProcessGroupGloo):
        def __init__(self, store: dist.Store, rank: int, size: int, **given: Any) -> None:
            # A group of one rank shows the options that torch would choose, with its interfaces.
            options: Any = dist.ProcessGroupGloo(dist.HashStore(), 0, 1, **given).options
            options._threads = 1
            super().__init__(store, rank, size, options)

    return patch.object(dist.distributed_c10d, "ProcessGroupGloo", Gloo)


def local(tensor: torch.Tensor) -> torch.Tensor:
    """A DTensor's own shard, not a view of it, outside autograd; any other tensor as it is."""
    return tensor._local_tensor if isinstance(tensor, DTensor) else tensor


def writes_to(tensor: torch.Tensor) -> int:
    """How often it has been changed in place."""
    return tensor._version


def optimizer_hooks(optimizer: torch.optim.Optimizer) -> list[dict]:
    """The tables in which it keeps the hooks on its steps and its state."""
    return [
        table
        for name, table in vars(optimizer).items()
        if name.startswith("_optimizer_") and name.endswith("_hooks")
    ]


def has_step_hooks(optimizer: torch.optim.Optimizer) -> bool:
    return any(vars(optimizer).get(f"_optimizer_step_{when}_hooks") for when in ("pre", "post"))


def with_thread_state(task: Callable[[], Any], device: torch.device) -> Callable[[], Any]:
    """`task`, for another thread: with what torch keeps apart for each, as it is in this one."""
    c, kinds = torch._C, ("cpu", "cuda")
    modes = [c._get_dispatch_stack_at(n) for n in range(c._len_torch_dispatch_stack())]
    function_modes = [c._get_function_stack_at(n) for n in range(c._len_torch_function_stack())]
    casts = [(k, torch.get_autocast_dtype(k)) for k in kinds if torch.is_autocast_enabled(k)]
    hooks, gradients = c._autograd._top_saved_tensors_default_hooks(True), torch.is_grad_enabled()
    stream = torch.cuda.current_stream(device) if device.type == "cuda" else None
    threads = torch.get_num_threads()

    def run() -> Any:
        if stream:
            torch.cuda.set_device(device)
            torch.cuda.set_stream(stream)
        if torch.get_num_threads() != threads:
            torch.set_num_threads(threads)
        with ExitStack() as stack:
            stack.enter_context(torch.set_grad_enabled(gradients))
            stack.enter_context(torch.autograd.set_multithreading_enabled(False))
            for cast in casts:
                stack.enter_context(torch.autocast(*cast))
            if hooks:
                stack.enter_context(torch.autograd.graph.saved_tensors_hooks(*hooks))
            for mode in modes:
                c._push_on_torch_dispatch_stack(mode)
                stack.callback(c._pop_torch_dispatch_stack, getattr(mode, "_mode_key", None))
            for mode in function_modes:
                c._push_on_torch_function_stack(mode)
                stack.callback(c._pop_torch_function_stack)
            return task()

    return partial(copy_context().run, run)


def fsdp_hooks_only_if(
    module: torch.nn.Module, entering: Callable[[], bool], leaving: Callable[[], bool]
) -> None:
    """Lets calls of this FSDP unit pass by the hook that gathers it, or the one that frees it.

    Recomputation never does.
    """

    def call_if(wanted: Callable[[], bool], hook: Callable[..., Any], *args: Any) -> Any:
        return hook(*args) if wanted() or running_node_number() is not None else None

    state = module._get_fsdp_state()  # type: ignore[operator]
    for hooks, handle, wanted in (
        (module._forward_pre_hooks, state._pre_forward_hook_handle, entering),
        (module._forward_hooks, state._post_forward_hook_handle, leaving),
    ):
        hooks[handle.id] = partial(call_if, wanted, hooks[handle.id])


def on_all_threads() -> dict[str, Any]:
    """The profiler's option to see more than the thread that starts it."""
    return {"experimental_config": torch._C._profiler._ExperimentalConfig(profile_all_threads=True)}


def start_p2p(ops: list[dist.P2POp]) -> list[dist.Work]:
    """As torch's schedules do. Under NCCL, the other side must do it the same way."""
    from torch.distributed.pipelining.schedules import _batch_p2p

    return _batch_p2p(ops)


def pipeline_stage() -> Any:
    """`PipelineStage`. At the turn of a V, torch 2.11's greets its own rank, which Gloo refuses."""
    from torch.distributed.pipelining import PipelineStage

    class Stage(PipelineStage):
        def _get_init_p2p_neighbors_ops(self) -> list[dist.P2POp]:
            greetings = super()._get_init_p2p_neighbors_ops()
            return [op for op in greetings if op.group_peer != self.group_rank]

    return Stage


def run_pairs_with(schedule: Any, together: Callable[[Any, Any], tuple[Any, Any]]) -> None:
    """Have DualPipeV's paired actions call `together(forward, backward)`, not one and the other."""
    from torch.distributed.pipelining.schedules import OVERLAP_F_B

    def run(action: Any, call: Any) -> None:
        (f, i), (b, j) = ((x.stage_index, x.microbatch_index) for x in action.sub_actions)
        runtime = call.schedule_ref
        stages = {stage.stage_index: stage for stage in runtime._stages}
        for work in *runtime.fwd_recv_ops.pop((f, i), ()), *runtime.bwd_recv_ops.pop((b, j), ()):
            work.wait()
        inputs, loss = (call.arg_mbs[i], call.kwarg_mbs[i]), runtime._maybe_get_loss(stages[b], j)
        runtime.backward_counter[b] += 1
        output, _ = together(
            partial(stages[f].forward_one_chunk, i, *inputs, save_forward_output=False),
            partial(stages[b].backward_one_chunk, j, loss=loss, full_backward=True),
        )
        runtime._maybe_compute_loss(stages[f], output, call.target_mbs, i)
        if f + 1 in stages:
            stages[f + 1].set_local_fwd_input(output, i)
        if b - 1 in stages:
            stages[b - 1].set_local_bwd_input(stages[b].get_local_bwd_output(j), j)

    schedule.register_custom_function(OVERLAP_F_B, run)


def onednn_mm(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    """a @ b by oneDNN, which `torch.mm` doesn't use for float32. It has no autograd rule."""
    return torch.ops.mkldnn._linear_pointwise.default(a, b.T, None, "none", [], "")


def cpu_multiplies(dtype: torch.dtype) -> bool:
    """Whether torch multiplies matrices of this 16-bit type with instructions made for it."""
    if not torch.backends.mkldnn.is_available():
        return False
    if dtype == torch.float16:
        return torch.ops.mkldnn._is_mkldnn_fp16_supported()
    emulated = torch.cpu._is_avx512_supported() and not torch.cpu._is_avx512_bf16_supported()
    return torch.ops.mkldnn._is_mkldnn_bf16_supported() and not emulated


def is_watched() -> bool:
    """Whether a dispatch mode sees the operations: fake tensors, a tracer or a FLOP counter."""
    return torch._C._len_torch_dispatch_stack() > 0


def lower_right_mask(queries: int, keys: int) -> torch.Tensor:
    """`causal_lower_right`, without the [2, queries, keys] floats that it would allocate.

    Its tensor subclass can't be made under a dispatch mode.
    """
    with _disable_current_modes():
        mask = causal_lower_right(0, 0)
    mask.seq_len_q, mask.seq_len_kv = queries, keys
    return mask


@torch.compiler.assume_constant_result
def sdpa_picks_cudnn(device: torch.device, dtype: torch.dtype, width: int, value: int) -> bool:
    """Whether SDPA trains plain causal attention of these widths by cuDNN.

    That depends on the GPU, cuDNN's version and torch's settings. Meta stands for an H100.
    """
    if device.type != "cuda":
        offered = dtype.itemsize == 2 and torch.backends.cuda.cudnn_sdp_enabled()
        return device.type == "meta" and offered
    with _disable_current_modes(), torch.enable_grad():
        q, v = (
            torch.empty(1, 1, 128, n, device=device, dtype=dtype, requires_grad=True)
            for n in (width, value)
        )
        return torch._fused_sdp_choice(q, q, v, is_causal=True) == SDPBackend.CUDNN_ATTENTION.value


def softmax_backward(grad: torch.Tensor, out: torch.Tensor) -> torch.Tensor:
    return torch._softmax_backward_data(grad, out, -1, out.dtype)


# What the pickled metadata of `torch.distributed.checkpoint` names, beside its public records.
CHECKPOINT_METADATA_HELPERS = frozenset(
    {
        "torch.distributed.checkpoint.filesystem._StorageInfo",
        "torch.distributed.checkpoint.metadata._MEM_FORMAT_ENCODING",
        "torch.serialization._get_layout",
    }
)


def dispatch_mode() -> Any:
    """The base class of code that sees every operation, in backward too."""
    from torch.utils._python_dispatch import TorchDispatchMode

    return TorchDispatchMode


def is_phantom() -> bool:
    """Whether DTensor is trying an operation on fake tensors of global size, to learn its shape."""
    return torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE) is not None


@cache
def op_name(op: Any) -> str:
    """As in "aten::mm", without the overload."""
    return op._schema.name


def op_arguments(op: Any, args: tuple, kwargs: dict) -> dict[str, Any]:
    return dict(zip((a.name for a in op._schema.arguments), args, strict=False)) | kwargs


def op_writes(op: Any) -> bool:
    return op._schema.is_mutable


def next_node_number() -> int:
    """Autograd numbers its nodes as forward makes them."""
    return torch.autograd._get_sequence_nr()


def node_number(node: Any) -> int:
    return node._sequence_nr()


def running_node_number() -> int | None:
    """None outside backward."""
    node = torch._C._current_autograd_node()
    return None if node is None else node_number(node)


def after_backward(callback: Callable[[], None]) -> None:
    """From inside a backward pass: call back when it ends."""
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def group_of(argument: Any) -> dist.ProcessGroup:
    """The group behind a collective's argument: a name, or a boxed group."""
    if isinstance(argument, str):
        return dist.distributed_c10d._resolve_process_group(argument)  # type: ignore[arg-type]
    unboxed = isinstance(argument, dist.ProcessGroup)
    return argument if unboxed else dist.ProcessGroup.unbox(argument)


def join_fake_group(rank: int, world_size: int) -> None:
    """Become one rank of a world whose collectives return at once and move nothing."""
    from torch.testing._internal.distributed.fake_pg import FakeStore

    dist.init_process_group("fake", store=FakeStore(), rank=rank, world_size=world_size)


def fsdp_on_meta() -> list[AbstractContextManager]:
    """Let FSDP run on meta weights, and cut only the shards it asks for, not one for each rank."""
    from torch.distributed.fsdp._fully_shard import _fsdp_param, _fsdp_param_group

    class Chunks:
        def __init__(self, tensor: torch.Tensor, num_chunks: int, dim: int) -> None:
            self.tensor, self.dim, self.step = tensor, dim, -(-tensor.shape[dim] // num_chunks)

        def __getitem__(self, n: int) -> torch.Tensor:
            own = slice(n * self.step, (n + 1) * self.step)
            return self.tensor[(slice(None),) * self.dim + (own,)]

    return [
        patch.object(_fsdp_param_group.FSDPParamGroup, "_validate_no_meta_params", lambda _: None),
        patch.object(_fsdp_param, "_chunk_with_empty", Chunks),
    ]


def schedule_actions(kind: Any, ranks: int, stages: int, count: int, rank: int) -> list[Any]:
    """What one of torch's pipeline schedules has `rank` do, singly or in pairs."""

    class OneRank(kind):
        def _calculate_single_rank_operations(self, other: int) -> list:
            return super()._calculate_single_rank_operations(other) if other == rank else []

        def _add_bubbles_to_actions(self, _: int) -> dict:
            return self.pipeline_order

        def _prepare_schedule_with_comms(self, *_: Any) -> None:
            pass

    stage = SimpleNamespace(num_stages=stages, group_size=ranks, group_rank=rank, submod=None)
    looped = hasattr(kind, "_calculate_single_rank_operations")
    order = OneRank([stage] * (stages // ranks) if looped else stage, count).pipeline_order[rank]
    return [action.sub_actions or [action] for action in order if action]


fused_attention_cpu = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu
fused_attention_cpu_grad = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward
fused_attention_cuda = torch.ops.aten._scaled_dot_product_efficient_attention


def count_hooks(modules: list[torch.nn.Module]) -> int:
    kinds = "_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks"
    return sum(len(getattr(module, kind)) for module in modules for kind in kinds)


def forward_hooks(module: torch.nn.Module) -> list[Callable]:
    return [*module._forward_pre_hooks.values(), *module._forward_hooks.values()]


def call_eagerly(module: torch.nn.Module, *args: Any, **kwargs: Any) -> Any:
    """Call a module with its hooks, but past the graph of `module.compile()`."""
    return module._call_impl(*args, **kwargs)


def uncompiled(module: Any) -> Any:
    """The module that `torch.compile` has wrapped, or else this one."""
    return getattr(module, "_orig_mod", module)


def apply_to_tensors(module: torch.nn.Module, change: Callable[[torch.Tensor], Any]) -> None:
    """Replace each parameter and buffer, as `module.to` does."""
    module._apply(change)


def tracing_errors() -> tuple[type[Exception], ...]:
    """What torch.compile raises for code that it can't follow."""
    errors = torch._dynamo.exc
    return errors.Unsupported, errors.UserError, errors.TorchRuntimeError


def many_graphs() -> Any:
    """A context in which one function may be compiled for more than eight kinds of arguments."""
    return torch._dynamo.config.patch(recompile_limit=256)


def peak_cpu_bytes(run: Callable[[], object]) -> int:
    """The most that `run` has allocated for CPU tensors at one time."""
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        run()
    assert profile.kineto_results
    events = [e for e in profile.kineto_results.events() if e.name() == "[memory]"]
    return max(
        accumulate((e.nbytes() for e in sorted(events, key=lambda e: e.start_ns())), initial=0)
    )


def forget_meshes() -> None:
    """DTensor's caches hand out the first equal mesh that they saw, even of another world."""
    from torch.distributed.tensor.debug import _clear_sharding_prop_cache

    _clear_sharding_prop_cache()
