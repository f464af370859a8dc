"""Programs of one hand-written kernel, for tests of the launcher and of the stubs themselves."""

from poptorch_like.compiler.backends.base import serialized
from poptorch_like.compiler.backends.cuda import nvrtc
from poptorch_like.compiler.executable import LAUNCH, KernelLaunch
from poptorch_like.compiler.passes.manager import PassManager
from poptorch_like.ops.ir import Builder, TensorType
from poptorch_like.runtime.devices import cuda, driver

_BODIES = {
    "affine": "if (i < n) y[i] = 2 * x[i] + 1;",
    "four_at_a_time": "if (i < n / 4) ((Vector<float, 4> *)y)[i] = ((Vector<float, 4> *)x)[i];",
    "reverse": "__shared__ float s[64]; s[t] = x[i]; __syncthreads(); y[i] = s[63 - t];",
    "no_barrier_after_the_first": "__shared__ float s; if (t == 0) s = x[i]; y[i] = s;",
    "no_barrier_after_the_last": "__shared__ float s; if (t == 63) s = x[i]; y[i] = s;",
    "warp_sum": """float v = x[i];
        for (int d = 16; d; d /= 2) v += __shfl_xor_sync(~0u, v, d);
        y[i] = v;""",
    "skipped_shuffle": "if (t % 2) y[i] = __shfl_xor_sync(~0u, x[i], 1);",
    "skipped_barrier": "if (t < 32) __syncthreads();",
    "idle": "",
    "write_input": "x[i] = 0;",
}
_KERNEL = """
extern "C" __global__ void __launch_bounds__(256) {}(const __grid_constant__ Arguments<2, 1> a) {{
    float *x = global<float>(a.pointers[0]), *y = global<float>(a.pointers[1]);
    const int t = threadIdx.x, i = blockIdx.x * 64 + t, n = a.sizes[0];
    {}
}}"""


def launch_of(kernel, x, **changes):
    """A launch with 64 threads a block, and a thread for each element."""
    pointers, sizes, outputs = ((0, 0), (1, 0)), (x.numel(),), (TensorType.of(x),)
    launch = KernelLaunch(kernel, -(-x.numel() // 64), 64, pointers, sizes, outputs)
    return launch._replace(**changes)


def program_of(*launches, output="y"):
    """The input `x` goes through each launch in turn."""
    g, (first,) = Builder(), launches[0].outputs
    value = g.input("x", first.dtype, first.shape)
    for number, launch in enumerate(launches):
        (value,) = g.emit(LAUNCH, [value], launch.outputs, number=number)
    sources = {name: _KERNEL.format(name, body) for name, body in _BODIES.items()}
    cubins = nvrtc.build(sources, driver.describe(0).architecture)
    graph = g.finish({output: value})
    return serialized("handmade", graph, PassManager(), launches=launches, cubins=cubins)


def bound(program, replayed=True, **tensors):
    """A function that runs the program on GPU 0 with these tensors, as a call would."""
    engine = cuda.engine(0)
    loaded = engine.load(program, 1, replayed=replayed)
    run = loaded.bind(tensors)

    def call():
        with engine.working():
            run()

    call.loaded = loaded
    return call
