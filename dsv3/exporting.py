"""Importing this registers all that a saved `torch.export` program may name."""

from importlib import import_module
from importlib.util import find_spec

import torch

from dsv3.model.rope import Rotary, ScaledRotary
from dsv3.model.router import Routing
from dsv3.torch_private import register_namedtuple

# The model's own modules have registered the ops of the `torch` backend.
import_module("dsv3_kernels.fp8.layers")
if find_spec("triton"):
    import_module("dsv3_kernels.ops")

# A block takes and returns these. Saved programs hold the names, so those must stay.
for kind in Rotary, ScaledRotary, Routing:
    register_namedtuple(kind, serialized_type_name=f"dsv3.{kind.__name__}")
    torch.serialization.add_safe_globals([kind])
