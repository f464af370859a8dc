"""CUDA's standard ops: right on the CPU provider, and wholly on the GPU by the stubs."""

import math
from itertools import chain

import pytest
import torch
from torch import nn
from torch.nn import functional

import poptorch_like as poptorch
from benchmarks.workloads import Recurrent, Residual, WithLoss, cnn, mlp, transformer
from poptorch_like.compiler.passes.legalize import CUDA
from poptorch_like.ops.ir import Builder
from poptorch_like.runtime.devices import cuda
from tests.cuda import checks, registry
from tests.oracle import Loss, assert_infers_as_eager, assert_trains_as_eager
from tests.sweep.compare import Status, compare
from tests.sweep.entries import run_entry
from tests.sweep.selection import seeded_part, slow_whole

pytestmark = pytest.mark.integration
HALVES = [torch.float16, torch.bfloat16]


def images(*shape):
    return lambda: (torch.randn(shape), torch.randint(10, shape[:1]))


def tokens():
    return torch.randint(100, (2, 4)), torch.randint(100, (2, 4))


MODELS = {
    "mlp": (lambda: mlp(8, 8, 10), images(4, 8)),
    "cnn": (cnn, images(2, 1, 28, 28)),
    "residual": (lambda: nn.Sequential(Residual(2, 4), nn.Flatten()), images(4, 2, 4, 4)),
    "lstm": (Recurrent, tokens),
    "transformer": (lambda: transformer(1, 16, 0), tokens),
}


@pytest.mark.parametrize("name", MODELS)
def test_a_model_trains_as_eager(cuda_programs, name):
    net, batch = MODELS[name]
    assert_trains_as_eager(WithLoss(net()), [batch(), batch()], rtol=1e-4, atol=2e-5)
    assert len(cuda_programs) == (4 if name == "lstm" else 2)  # The body of a loop counts too.


@pytest.mark.parametrize("dtype", HALVES, ids=str)
@pytest.mark.parametrize("name", ["residual", "transformer"])
def test_a_half_model_trains_as_it_does_lowered_for_the_cpu(request, name, dtype):
    def losses():
        torch.manual_seed(0)
        net, batch = MODELS[name]
        (x, labels), trainer = batch(), poptorch.trainingModel(WithLoss(net()).to(dtype))
        x = x.to(dtype) if x.is_floating_point() else x
        return torch.stack([trainer(x, labels) for _ in range(3)])

    expected = losses()
    programs = request.getfixturevalue("cuda_programs")
    torch.testing.assert_close(losses(), expected)
    assert programs


@pytest.mark.parametrize(
    ("name", "dtype"),
    [
        *seeded_part("float32", 40, seed="cuda "),
        *seeded_part("int64", 10, seed="cuda "),
        *seeded_part("bool", 10, seed="cuda "),
    ],
)
def test_an_entry_of_the_sweep_follows_eager(cuda_programs, name, dtype):
    outcome = run_entry(name, dtype, limit=2)
    assert outcome.status <= Status.PASS, outcome.detail


@pytest.mark.parametrize(("name", "dtype"), slow_whole("float32", "int64"))
def test_no_entry_of_the_sweep_is_wrong_or_leaves_the_gpu(cuda_programs, name, dtype):
    outcome = run_entry(name, dtype, limit=1)
    assert outcome.status <= Status.REFUSED, outcome.detail


@pytest.mark.parametrize(
    ("name", "dtype"),
    [
        *seeded_part("float16", 8, seed="cuda "),
        *seeded_part("bfloat16", 8, seed="cuda "),
        *slow_whole("float16", "bfloat16"),
    ],
)
def test_an_entry_in_half_fares_as_it_does_lowered_for_the_cpu(request, name, dtype):
    """Eager's half kernels round at places of their own, so some entries miss on the CPU too."""
    expected = run_entry(name, dtype, limit=1)
    request.getfixturevalue("cuda_programs")
    outcome = run_entry(name, dtype, limit=1)
    if name == "nn.functional.multi_head_attention_forward":
        reason = "Dropout gives few distinct results, and CUDA's rounding moves them off eager's"
        request.applymarker(pytest.mark.xfail(reason=reason))
    assert outcome.status <= expected.status, outcome.detail


def curves(x):
    functions = ("tan", "atan", "asin", "acos", "sinh", "cosh", "asinh", "acosh", "atanh", "log")
    return [getattr(x, name)() for name in functions]


EXTREMES = torch.tensor([0, 1e-30, -1e-4, 0.3, -0.99, 1, 2.5, -40, 1e20, math.inf, math.nan])
LARGE = torch.tensor([[2**60 + 1, -3], [5, 2**55 + 7]])
WORKAROUNDS = {
    **{f"curves-{t}": (curves, EXTREMES.to(t)) for t in (*HALVES, torch.float32, torch.float64)},
    "integer-pad": (lambda x: functional.pad(x, (1, 2, 0, 1), value=7), LARGE),
    "integer-matmul": (lambda x: x @ (x % 3), LARGE),
    "integer-remainder": (lambda x: (x % x.flip(0), x.fmod(x.t())), LARGE),
    "constant-shift": (lambda x: (x << 3, x >> 2), LARGE),
    "boolean-where": (lambda x: torch.where(x, x.t(), ~x), LARGE > 0),
    "long-concat": (lambda x: torch.cat([x[: 1 + i % 3] + i for i in range(70)]), EXTREMES),
    "top-k": (lambda x: x.topk(2), torch.arange(9.0).bfloat16()),
    "dropout": (lambda x: functional.dropout(x, 0.5), torch.ones(64)),
    "masked-rows": (
        lambda x: torch.ops.aten._safe_softmax(x.log(), 1),
        torch.tensor([[0, 0], [0, 1.0], [math.nan, 0]]),
    ),
}


@pytest.mark.parametrize("name", WORKAROUNDS)
def test_a_workaround_for_a_missing_kernel_follows_eager(cuda_programs, name):
    function, x = WORKAROUNDS[name]
    outcome = compare(function, (x,))
    assert outcome.status == Status.PASS, outcome.detail


X = torch.linspace(-3, 3, 48).view(2, 4, 6)
FUSED = {
    "LayerNormalization": lambda x: functional.layer_norm(x, (6,), X[0, 0], X[0, 1]),
    "Gelu": lambda x: functional.gelu(functional.gelu(x), approximate="tanh"),
    "Softmax": lambda x: x.softmax(-1),
    "FusedMatMul": lambda x: x @ x.mT,
}


@pytest.mark.parametrize("op", FUSED)
def test_a_layer_is_one_of_onnx_runtimes_ops(cuda_programs, op):
    assert_infers_as_eager(FUSED[op], X)
    assert cuda_programs[0].op_counts.keys() == {op}


@pytest.mark.parametrize("dtype", HALVES, ids=str)
def test_a_lone_operation_in_half_needs_no_casts(cuda_programs, dtype):
    assert_infers_as_eager(lambda x: (x * 0.5 + x).relu(), X.to(dtype), rtol=0, atol=0)
    assert cuda_programs[0].op_counts == {"Mul": 1, "Add": 1, "Max": 1}


def two_groups(parameters):
    first, *rest = parameters
    groups = [{"params": [first, *rest[::2]]}, {"params": rest[1::2], "lr": 0.02}]
    return torch.optim.AdamW(groups, lr=0.01)


OPTIMIZERS = {
    "adam": lambda parameters: torch.optim.Adam(parameters, amsgrad=True),
    "two-groups": two_groups,
    "sgd": lambda parameters: torch.optim.SGD(parameters, 0.1, 0.9, dampening=0.5),
    "lamb": poptorch.optim.LAMB,
}


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_the_update_on_flat_buffers_follows_eager(cuda_programs, name):
    model = Loss(nn.Sequential(*(nn.Linear(i, i + 1) for i in range(1, 7))))
    batches = [(torch.randn(5, 1), torch.randn(5, 7)) for _ in range(3)]
    assert_trains_as_eager(model, batches, OPTIMIZERS[name])


def test_adam_costs_a_small_parameter_one_launch_for_each_tensor_of_its_state(cuda_programs):
    def launches(layers):
        model = Loss(nn.Sequential(*(nn.Linear(3, 3) for _ in range(layers))))
        trainer = poptorch.trainingModel(model, optimizer=torch.optim.Adam(model.parameters()))
        trainer.compile(torch.ones(1, 3), torch.ones(1, 3))
        counts = cuda_programs[-1].op_counts
        return sum(counts.values()) - counts["Reshape"]

    assert launches(5) - launches(2) == 6 * len(["weight", "step", "exp_avg", "exp_avg_sq"])


def test_draws_hash_their_keys_together_and_give_the_cpus_numbers(request):
    def draws(count):
        def run(x):
            return [torch.rand_like(x) for _ in range(count)]

        return poptorch.inferenceModel(run, poptorch.Options().randomSeed(7))(X)

    expected, programs = draws(6), request.getfixturevalue("cuda_programs")
    torch.testing.assert_close(draws(6), expected, rtol=0, atol=0)
    draws(5)
    assert programs[0].op_counts["BitwiseXor"] - programs[2].op_counts["BitwiseXor"] == 3


def planted():
    """A program with a determinant, for which there is only a CPU kernel."""
    g = Builder()
    determinant = g.op("Det", [-g.input("x", torch.float32, (2, 2))], ())
    return checks.optimized("planted", g.finish({"y": -determinant}))


def test_a_planted_node_fails_the_registry_check(stubs):
    with pytest.raises(AssertionError, match=r"No CUDA kernel: .*Det"):
        checks.assert_runs_on_cuda(planted())


def test_a_planted_node_is_refused_by_name_unless_allowed(stubs, monkeypatch):
    with pytest.raises(poptorch.Error, match=r"(?s)no CUDA kernel for Det.*ALLOW_CPU_FALLBACK"):
        cuda.engine(0).load(planted(), 1, replayed=True)
    monkeypatch.setenv("POPTORCH_ALLOW_CPU_FALLBACK", "1")
    with pytest.warns(UserWarning, match="Running Det"):
        loaded = cuda.engine(0).load(planted(), 1, replayed=True)
    assert "the CPU runs Det" in loaded.note


def test_the_table_of_kernels_claims_none_that_the_provider_lacks(stubs):
    spelling = {"float32": "float", "float64": "double"}
    rows = [row for row in registry.kernels() if not row[0] and row[2][0] <= 21 <= row[2][1]]
    for op, dtypes in CUDA.kernel_types.items():
        have = {x for _, name, _, types in rows if name == op for x in chain(*types.values())}
        names = (str(dtype).removeprefix("torch.") for dtype in dtypes)
        assert {f"tensor({spelling.get(name, name)})" for name in names} <= have, op
