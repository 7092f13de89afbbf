"""The base of all that watches a run: it sees each operation on this rank's own tensors."""

from typing import Any

from dsv3.torch_private import dispatch_mode, is_phantom, op_name

WRAPPERS = "DTensor", "AsyncCollectiveTensor"
# Autograd takes these apart; where it is off, as under `inference_mode`, they arrive in one piece.
WHOLE = {
    f"aten::{name}" for name in ["linear", "matmul", "einsum", "to", "scaled_dot_product_attention"]
}


class Watcher(dispatch_mode()):  # type: ignore[misc]
    def __torch_dispatch__(self, op: Any, types: Any, args: tuple = (), kwargs: Any = None) -> Any:
        if types and any(kind.__name__ in WRAPPERS for kind in types):
            return NotImplemented  # It unwraps itself, and comes back as local operations.
        if is_phantom():
            return op(*args, **kwargs or {})
        if op_name(op) in WHOLE:
            with self:
                return op.decompose(*args, **kwargs or {})
        return self.run(op, args, kwargs or {})

    def run(self, op: Any, args: tuple, kwargs: dict[str, Any]) -> Any:
        result = op(*args, **kwargs)
        self.saw(op, args, kwargs, result)
        return result

    def saw(self, op: Any, args: tuple, kwargs: dict[str, Any], result: Any) -> None:
        raise NotImplementedError
