"""Two ways to run FLA's real kernels with no GPU. Each changes Triton for the whole process,
and must come before anything imports it, as torch's compiler does.
"""

import ast
import os
from types import SimpleNamespace


def interpret():
    """Kernels then compute on CPU tensors, in float32 or float16, with their first configuration."""
    os.environ["TRITON_INTERPRET"] = "1"
    from triton.runtime import autotuner, interpreter

    def run_first(tuner, *args, **kwargs):
        return tuner.fn.run(*args, **kwargs, **configurations(tuner, args, kwargs)[0].all_kwargs())

    def add_index(tensor, scope, add_the_rest=interpreter._patch_lang_tensor):
        """The interpreter keeps a scalar as an array of one, which NumPy no longer turns into an int."""
        add_the_rest(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda self: self.handle.data.item())

    def visit_loop(transformer, loop):
        """A compiled loop's index is a tensor, and FLA calls its methods."""
        transformer.generic_visit(loop)
        if isinstance(loop.iter, ast.Call) and ast.unparse(loop.iter.func) == "range":
            index = ast.unparse(loop.target)
            loop.body[:0] = ast.parse(f"{index} = interpreter_semantic.to_tensor({index}, False)").body
        return loop

    autotuner.Autotuner.run = run_first
    interpreter._patch_lang_tensor = add_index
    interpreter.ASTTransformer.visit_For = visit_loop

    import triton.language as tl
    from triton.language.extra import libdevice

    # These are the GPU's own functions, which the interpreter lacks.
    libdevice.log1p, libdevice.expm1 = (lambda x: tl.log(1 + x)), (lambda x: tl.exp(x) - 1)
    # The interpreter replaces tl's functions while a kernel runs, and FLA keeps its own name for this one.
    gather, tl.gather = tl.gather, lambda *args, **kwargs: tl.gather(*args, **kwargs)
    import fla.ops  # noqa: F401

    tl.gather = gather


def compile_for_h100():
    """Kernels are then compiled for sm90 with one configuration, and not launched. Returns what notes the launches."""
    import torch
    import triton
    from triton.backends.compiler import GPUTarget
    from triton.runtime import autotuner, jit

    launches = SimpleNamespace(compile=True, found=[])
    limits = {"max_shared_mem": 232_448, "multiprocessor_count": 132}
    driver = SimpleNamespace(
        get_current_target=lambda: GPUTarget("cuda", 90, 32),
        get_current_device=lambda: 0,
        get_current_stream=lambda _: 0,
        utils=SimpleNamespace(get_device_properties=lambda _: limits),
    )
    triton.runtime.driver.set_active(driver)
    # FLA asks these when it is imported, and picks its tiles and its refusals by them.
    torch.cuda.get_device_name = lambda *_: "NVIDIA H100"
    torch.cuda.get_device_capability = lambda *_: (9, 0)
    torch.cuda.device_count = lambda: 1

    def run_middle(tuner, *args, **kwargs):
        found = configurations(tuner, args, kwargs)
        return tuner.fn.run(*args, **kwargs, **found[len(found) // 2].all_kwargs())

    def only_compile(kernel, *args, grid, warmup, _run=jit.JITFunction.run, **kwargs):
        binary = _run(kernel, *args, grid=grid, warmup=True, **kwargs) if launches.compile else None
        named = dict(zip(kernel.arg_names, args, strict=False)) | kwargs
        launches.found.append(SimpleNamespace(binary=binary, grid=grid(named) if callable(grid) else grid))

    autotuner.Autotuner.run = run_middle
    jit.JITFunction.run = only_compile
    return launches


def configurations(tuner, args, kwargs):
    tuner.nargs = dict(zip(tuner.arg_names, args, strict=False))
    return tuner.prune_configs(kwargs)
