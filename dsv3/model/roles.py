"""What each parameter is. A module declares that in `roles`, so that nothing guesses from names."""

from typing import Literal, NamedTuple

from torch import nn


class Role(NamedTuple):
    """What a parameter or a buffer is. A module lists its own in `roles`, by attribute name."""

    expert: bool = False  # It is a stack of routed experts, with one in each row.
    decayed: bool = True  # The default optimizer applies weight decay to it.
    init: Literal["normal", "ones", "zeros"] | None = None  # None keeps the values that it has.


MATRIX = Role(init="normal")
EXPERT_STACK = Role(expert=True, init="normal")
GAIN = Role(decayed=False, init="ones")
BIAS = Role(decayed=False, init="zeros")


def roles_of(model: nn.Module) -> dict[str, Role]:
    """By name. What no module declares keeps its values, and is decayed unless it is a vector."""
    found = {}
    for prefix, module in model.named_modules(remove_duplicate=False):
        declared = getattr(module, "roles", None)
        declared = declared if isinstance(declared, dict) else {}  # The name is a common one.
        tensors = *module.named_parameters(prefix, False), *module.named_buffers(prefix, False)
        for name, tensor in tensors:
            role = declared.get(name.rpartition(".")[2])
            found[name] = role if isinstance(role, Role) else Role(decayed=tensor.ndim > 1)
    return found
