"""Triton's real compile and launch path on CPU tensors, over a stub of libcuda that runs nothing.

The loader reads its search path when a process starts, so the stub serves child processes: start
one with `environment`, and call `install` in it.
"""

import ctypes
import os
import re
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.backends.nvidia import driver as nvidia

PARAMETER = re.compile(r"^\s*\.param .*?\.[a-z](\d+) .*?(?:\[(\d+)\])?,?$", re.MULTILINE)
CALLBACK = ctypes.CFUNCTYPE(
    None, ctypes.c_void_p, *[ctypes.c_uint] * 3, ctypes.c_void_p, ctypes.POINTER(ctypes.c_void_p)
)


def environment(folder, *first_on_path):
    """Build the stub in `folder`, and give the environment of a process that uses it."""
    library, source = Path(folder, "libcuda.so.1"), Path(__file__).with_suffix(".c")
    if not library.exists():
        flags = ["-O2", "-shared", "-fPIC", "-Wl,-soname,libcuda.so.1", "-I", *nvidia.include_dirs]
        subprocess.run([os.getenv("CC", "cc"), *flags, source, "-o", library], check=True)
    env = {key: value for key, value in os.environ.items() if key != "TRITON_INTERPRET"}
    return env | {
        "PYTHONPATH": os.pathsep.join([*map(str, first_on_path), *sys.path]),
        "LD_LIBRARY_PATH": os.pathsep.join([str(folder), os.getenv("LD_LIBRARY_PATH", "")]),
        "TRITON_LIBCUDA_PATH": str(folder),
        "CUDA_VISIBLE_DEVICES": "",
    }


class Launch(NamedTuple):
    """What the driver was given."""

    name: str
    function: int
    programs: int
    threads: int
    shared: int
    stream: int
    parameters: tuple[bytes, ...]


class Driver(nvidia.CudaDriver):
    """Triton's own driver, less its questions to torch about the GPU."""

    def __init__(self):
        super().__init__()
        self.library = ctypes.CDLL("libcuda.so.1")
        self.device, self.stream = 0, 1
        self.get_current_device = lambda: self.device
        self.get_current_stream = lambda device: self.stream + 100 * device
        self.functions = {}
        triton.knobs.runtime.kernel_load_end_hook.add(self.loaded)

    def get_current_target(self):
        return GPUTarget("cuda", 90, 32)

    def loaded(self, module, function, name, files, digest):
        ptx = Path(files[f"{name}.ptx"]).read_text()
        entry = ptx[ptx.index(".entry") :].partition(")")[0]
        sizes = [int(bits) // 8 * int(count or 1) for bits, count in PARAMETER.findall(entry)]
        self.functions[function] = name, sizes

    def exchange_device(self, device):
        previous, self.device = self.device, device
        return previous

    def is_capturing(self):
        """Like any call of CUDA's runtime, it gives this thread a context."""
        return self.library.cuCtxSetCurrent(1) != 0

    @contextmanager
    def recording(self):
        launches = []

        @CALLBACK
        def record(function, programs, threads, shared, stream, parameters):
            name, sizes = self.functions[function]
            values = tuple(ctypes.string_at(parameters[i], size) for i, size in enumerate(sizes))
            launches.append(Launch(name, function, programs, threads, shared, stream, values))

        hook = ctypes.c_void_p.in_dll(self.library, "on_launch")
        hook.value = ctypes.cast(record, ctypes.c_void_p).value
        try:
            yield launches
        finally:
            hook.value = None


def install():
    """Give this process the stub for good. Returns the driver, and the target to pin."""
    from dsv3_kernels import tuning
    from dsv3_kernels.target import Gpu

    driver = Driver()
    triton.runtime.driver.set_active(driver)
    torch.cuda.current_device = driver.get_current_device
    torch.cuda._exchange_device = torch.cuda._maybe_exchange_device = driver.exchange_device
    torch.cuda.is_current_stream_capturing = driver.is_capturing
    tuning.milliseconds = lambda run: 0.0  # The first tile wins.
    return driver, Gpu(90, 132, name="stub")
