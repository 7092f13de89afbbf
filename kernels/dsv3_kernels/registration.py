"""Register a function as an op, and skip the dispatcher where it would only pass the call on.

The names that the kernels take from torch's private side are all here.
"""

from collections.abc import Callable
from types import UnionType
from typing import Any, get_args, get_type_hints

import torch
from torch import Tensor
from torch._C import (
    DispatchKey,
    DispatchKeySet,
    _any_requires_grad,
    _dispatch_tls_local_include_set,
    _is_tracing,
)
from torch._C._autograd import _profiler_enabled
from torch._C._dynamo.eval_frame import get_eval_frame_callback
from torch.autograd import forward_ad, profiler
from torch.autograd.graph import increment_version
from torch.compiler import is_compiling, is_dynamo_compiling
from torch.fx.experimental.proxy_tensor import get_proxy_mode
from torch.nn import Parameter
from torch.overrides import has_torch_function
from torch.utils._python_dispatch import is_in_torch_dispatch_mode

# A thread begins with these keys. Every dispatch mode, function transform and tracer adds one.
USUAL_KEYS = DispatchKeySet(DispatchKey.BackendSelect) | DispatchKeySet(DispatchKey.ADInplaceOrView)
OTHER_KEYS = ~USUAL_KEYS.raw_repr()
TENSORS = {Tensor, Parameter}


def recording() -> bool:
    """Whether torch.export, make_fx or jit.trace is recording the operations, to replay them.

    Such a graph may be differentiated and given other inputs, whatever the grad mode is now. It
    keeps no branch on a value, and no `autograd.Function`'s backward. So it must be made of
    operations that have their own gradients. torch.compile keeps both, and does not count.
    """
    if is_dynamo_compiling() or is_in_torch_dispatch_mode():
        if is_compiling():  # Not `is_exporting()`, which older compilers take to be true.
            return torch.compiler._is_exporting_flag
        return _is_tracing() or get_proxy_mode() is not None
    return _is_tracing()


def has_tangent(*values: Any) -> bool:
    """Whether a forward-mode derivative rides on any. A custom op would drop it in silence."""
    if is_compiling() or forward_ad._current_level < 0:
        return False
    tensors = (value for value in values if isinstance(value, Tensor))
    return any(forward_ad.unpack_dual(x).tangent is not None for x in tensors)


class Op:
    """torch.ops.dsv3.<name>: a `torch.library.custom_op` whose function is also its fake.

    The way through the dispatcher and back into Python costs the host as much as a launch. So
    plain tensors that need no gradient go straight to the function, unless something would see
    the op: a mode, a subclass, a transform, a tracer, torch.compile or the profiler.
    """

    def __init__(self, name: str, function: Callable, mutates: tuple[str, ...]) -> None:
        op = torch.library.custom_op(f"dsv3::{name}", function, mutates_args=mutates)
        op.register_fake(function)
        self.register_autograd = op.register_autograd
        self._opoverload = op._opoverload
        self._function = function
        hints = {key: hint for key, hint in get_type_hints(function).items() if key != "return"}
        self._types = [_exact_types(hint) for hint in hints.values()]
        self._mutated = [i for i, key in enumerate(hints) if key in mutates]

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if is_compiling():
            return self._opoverload(*args, **kwargs)
        if forward_ad._current_level >= 0 and has_tangent(*args, *kwargs.values()):
            raise ValueError("The Triton kernels have no forward-mode derivative; use backward()")
        if kwargs or self._needs_dispatcher(args):
            return self._opoverload(*args, **kwargs)
        for i in self._mutated:
            increment_version(args[i])
        return self._function(*args)

    def _needs_dispatcher(self, args: tuple) -> bool:
        if (
            has_torch_function(args)
            or _dispatch_tls_local_include_set().raw_repr() & OTHER_KEYS
            or _profiler_enabled()
            or profiler._is_profiler_enabled  # In any thread.
            or get_eval_frame_callback()  # Dynamo would trace the function's own frame.
            or (torch.is_grad_enabled() and _any_requires_grad(*args))
        ):
            return True
        for arg, types in zip(args, self._types, strict=False):
            kind = type(arg)
            # The dispatcher converts other types, and writes out a lazy negation or zero.
            if kind not in types or (kind in TENSORS and (arg.is_neg() or arg._is_zerotensor())):
                return True
        return False


def _exact_types(hint: Any) -> set:
    """The types that the dispatcher would hand on unchanged. No value has a type as list[int]."""
    types = set(get_args(hint)) if isinstance(hint, UnionType) else {hint}
    return types | TENSORS if Tensor in types else types
