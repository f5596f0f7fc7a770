"""Checking Triton kernels with no GPU: compile them for a named card, or interpret them."""

import contextlib
import dataclasses
import pathlib
import re
import subprocess
import tempfile
import threading
from unittest import mock

import jax
import numpy as np

from moe_jax.backends.triton.extra import trouble

if not trouble():
    import jax_triton
    import triton
    from triton.runtime import interpreter

_ONE_AT_A_TIME = threading.Lock()  # XLA runs callbacks in parallel, and the interpreter is global.


@dataclasses.dataclass(frozen=True)
class Kernel:
    name: str
    warps: int
    shared_bytes: int
    capability: int
    ptx: str = dataclasses.field(repr=False)

    def assemble(self):
        """The report of ptxas, which Triton ships."""
        target = re.search(r"\.target (\w+)", self.ptx)[1]
        with tempfile.TemporaryDirectory() as folder:
            pathlib.Path(folder, "kernel.ptx").write_text(self.ptx)
            command = [triton.knobs.nvidia.ptxas.path, "-v", f"-arch={target}", "kernel.ptx"]
            done = subprocess.run(command, cwd=folder, capture_output=True, text=True, check=False)
        assert done.returncode == 0, done.stderr
        return done.stderr


def lowered(function, *arguments):
    """The program's text and its kernels. A mock is the launcher that only the CUDA plugin has."""
    launcher = mock.Mock()
    launcher.TritonKernel = lambda name, warps, _, shared, ptx, __, capability: Kernel(
        name, warps, shared, capability, ptx
    )
    launcher.TritonKernelCall.return_value.to_proto.return_value = b""
    library = jax_triton.triton_lib
    with (
        mock.patch.object(library, "triton_kernel_call_lib", launcher),
        mock.patch.object(library.TritonFunction, "_kernel_cache", {}),
    ):
        program = jax.jit(function).trace(*arguments).lower(lowering_platforms=("cuda",))
    kernels = dict.fromkeys(call.args[0] for call in launcher.TritonKernelCall.call_args_list)
    return program.as_text(), list(kernels)


@contextlib.contextmanager
def interpreting():
    """Kernels that are traced and run in here go to Triton's interpreter."""

    def call_from_kernel(function, *arguments, **keywords):
        return interpreter.InterpretedFunction(function.fn).rewrite()(*arguments, **keywords)

    jax.clear_caches()
    with (
        mock.patch.object(jax_triton, "triton_call", _interpreted_call),
        mock.patch.object(triton.JITFunction, "__call__", call_from_kernel),
    ):
        yield
    jax.clear_caches()


def _interpreted_call(*inputs, kernel, out_type, grid, spec, input_output_aliases, **named):
    def run(arrays, in_place):
        # Whatever a kernel leaves unwritten is NaN, or an index far out of range.
        outputs = jax.tree.map(_poisoned, out_type)
        for number, array in in_place.items():
            jax.tree.leaves(outputs)[number][...] = array
        given = [
            np.ascontiguousarray(array) if array is not None else value
            for array, value in zip(arrays, inputs_as_constants, strict=True)
        ]
        with _ONE_AT_A_TIME:
            _interpret(kernel, grid, [*given, *outputs], spec)
        return outputs

    inputs_as_constants = [None if isinstance(value, jax.Array) else value for value in inputs]
    arrays = [value if isinstance(value, jax.Array) else None for value in inputs]
    operands = jax.tree.leaves([inputs, [named.get(name) for name in kernel.arg_names]])
    in_place = {output: operands[operand] for operand, output in input_output_aliases.items()}
    return jax.pure_callback(run, jax.eval_shape(lambda it: it, out_type), arrays, in_place)


def _poisoned(like):
    return np.full(like.shape, 2**30 if like.dtype == np.int32 else np.nan, like.dtype)


def _interpret(kernel, grid, arguments, spec):
    """As the interpreter's own launcher does, which takes only torch's tensors."""
    builder, arrays = interpreter.interpreter_builder, jax.tree.leaves(arguments)
    spans = [(a.ctypes.data, a.nbytes) for a in arrays if isinstance(a, np.ndarray)]
    patches = [interpreter._patch_lang(f.fn) for f in (kernel, triton.language.standard.sum)]
    # Triton 3.6's own version fails on NumPy 2.5.
    patches[-1].set_attr(triton.language.tensor, "__index__", lambda it: it.handle.data.item())
    try:
        values = [_as_tensor(argument) for argument in arguments]
        grid = (*grid, 1, 1)[:3]
        builder.set_grid_dim(*grid)
        with _within(spans, "create_masked_load", 1), _within(spans, "create_masked_store", 2):
            for place in np.ndindex(grid):
                builder.set_grid_idx(*place)
                kernel(*values, spec)
    finally:
        for patch in reversed(patches):
            patch.restore()


def _as_tensor(argument):
    if isinstance(argument, np.ndarray):
        name = jax_triton.triton_lib.get_type_id(jax.core.ShapedArray((), argument.dtype))
        kind = triton.language.str_to_ty(name, None)
        address = np.array([argument.ctypes.data], np.uint64)
        return triton.language.tensor(interpreter.TensorHandle(address, kind), kind)
    return interpreter._implicit_cvt(argument)


def _within(spans, access, mask_position):
    """Fail on an unmasked address outside the kernel's arrays, which a GPU might not notice."""
    unchecked = getattr(interpreter.interpreter_builder, access)

    def checked(*arguments):
        addresses, mask = np.broadcast_arrays(arguments[0].data, arguments[mask_position].data)
        used = addresses[mask.astype(bool)]
        inside = [(start <= used) & (used < start + size) for start, size in spans]
        assert np.any(inside, axis=0).all(), f"{access} is out of bounds"
        return unchecked(*arguments)

    return mock.patch.object(interpreter.interpreter_builder, access, checked)
