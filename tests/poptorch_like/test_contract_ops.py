"""Small promises about stages, precision, ops and replicas, one test each."""

import copy
import operator
import pickle
import re

import pytest
import torch
from torch import distributions, nn
from torch.nn import functional as F
from torch.testing import assert_close

import poptorch_like as poptorch
from poptorch_like import (
    AutoStage,
    CommGroupType,
    MatMulSerializationMode,
    OverlapMode,
    Phase,
    PipelinedExecution,
    SerialPhasedExecution,
    ShardedExecution,
    Stage,
    autocasting,
)
from tests.oracle import Loss, assert_infers_as_eager, assert_trains_as_eager, eager_step, sgd
from tests.sweep.compare import Status, compare

HALF, FLOAT = torch.float16, torch.float32


@pytest.fixture(autouse=True)
def _unfused(monkeypatch):
    monkeypatch.setenv("POPTORCH_FUSION", "never")


def assert_matches_eager(function, *args):
    outcome = compare(function, args, backward=True)
    assert outcome.status == Status.PASS, outcome.detail


# Blocks and strategies


def on_ipus(*ipus):
    layers = (poptorch.BeginBlock(nn.Linear(3, 3), str(i), ipu) for i, ipu in enumerate(ipus))
    return nn.Sequential(*layers)


def blocks_of(model):
    executor = poptorch.inferenceModel(model, poptorch.Options().useDevices(["cpu:0", "cpu:1"]))
    assert_close(executor(x := torch.randn(3)), model(x))
    return [list(stage.blocks) for stage in executor._latest.executable.stages]


def test_anonymous_blocks_are_counted_afresh_in_each_trace_and_by_use_auto_id():
    def model(x):
        for ipu in (0, 1):
            with poptorch.Block(ipu_id=ipu):
                x = x.sin()
        poptorch.Block.useAutoId()
        with poptorch.Block(ipu_id=1):
            return x.exp()

    assert blocks_of(model) == blocks_of(model) == [["0"], ["1", "0"]]


def test_an_anonymous_mark_keeps_the_id_of_its_first_trace():
    first, second = (poptorch.BeginBlock(nn.Tanh(), ipu_id=ipu) for ipu in (0, 1))
    assert blocks_of(nn.Sequential(first, second)) == [["0"], ["1"]]
    assert blocks_of(nn.Sequential(nn.Tanh(), second)) == [[], ["1"]]


def test_a_mark_can_be_copied_pickled_bypassed_and_made_again():
    def after_sin(layer):
        return blocks_of(lambda x: layer(x.sin()))

    layer = poptorch.BeginBlock(nn.Tanh(), "a", 1)
    assert after_sin(copy.copy(layer)) == [[], ["a"]]
    assert after_sin(layer.forward) == []
    poptorch.removeBlocks(layer)
    assert after_sin(poptorch.BeginBlock(layer, "b", 1)) == [[], ["b"]]
    wrapper = pickle.dumps(poptorch.BeginBlock(torch.cos, "c", 1))
    assert after_sin(pickle.loads(wrapper)) == [[], ["c"]]


def test_a_closed_block_does_not_restore_the_outer_one_and_an_unused_one_is_dropped(caplog):
    def model(x):
        with poptorch.Block("outer", 0):
            x = x.sin()
            with poptorch.Block("unused", 1):
                x.cos()
            with poptorch.Block("inner", 1):
                x = x.exp()
            return x.tanh()

    assert blocks_of(model) == [["outer"], ["inner"]]
    assert "follows the end of block 'inner'" in caplog.text


def test_strategies_hand_out_their_stages_and_phases():
    stage = Stage("a", "b")
    assert (stage.blocks, stage.ipu(1)) == (["a", "b"], stage)
    pipeline = ShardedExecution(stage, ["c", "d"], "e")
    assert isinstance(pipeline, PipelinedExecution)
    assert pipeline.stage("b") is stage
    assert [pipeline.stage(block).blocks for block in "ce"] == [["c", "d"], ["e"]]
    phased = SerialPhasedExecution(Phase("a", "b"), [Stage("c"), Stage("d")], ["e", "f"], "g")
    found = [[each.blocks for each in phased.phase(i).stages] for i in range(4)]
    assert found == [[["a", "b"]], [["c"], ["d"]], [["e", "f"]], [["g"]]]
    assert phased.phase(1).stage(1) is phased.stage("d")
    assert phased.phase(1).ipus(0, 1) is None


@pytest.mark.parametrize(("ipus", "least"), [((0, 1), 3), ((0, 1, 1), 3), ((0, 1, 0), 5)])
def test_a_strict_pipeline_needs_enough_accumulation(ipus, least):
    def compile_with(accumulation):
        options = poptorch.Options().strictMode()
        options.setExecutionStrategy(PipelinedExecution(AutoStage.AutoIncrement))
        options.Training.gradientAccumulation(accumulation)
        trainer = poptorch.trainingModel(Loss(on_ipus(*ipus)), options)
        trainer.compile(*torch.randn(2, accumulation, 3))

    compile_with(least)
    with pytest.raises(poptorch.Error, match=f"gradientAccumulation of at least {least}"):
        compile_with(least - 1)


@pytest.mark.parametrize(
    ("ipus", "strategy"),
    [
        ((0, 0), PipelinedExecution()),
        ((0, 70), ShardedExecution()),
        ((0, 2), SerialPhasedExecution("0", "1")),
    ],
)
def test_elsewhere_neither_sizes_nor_the_ipu_count_are_limited(ipus, strategy):
    options = poptorch.Options().strictMode().setExecutionStrategy(strategy)
    assert_trains_as_eager(Loss(on_ipus(*ipus)), [torch.randn(2, 2, 3)], options=options)


def test_a_pipeline_returns_every_nth_output():
    options = poptorch.Options().useDevices(["cpu:0", "cpu:1"]).deviceIterations(4)
    model, x = on_ipus(0, 1), torch.randn(4, 3)
    executor = poptorch.inferenceModel(model, options.outputMode(poptorch.OutputMode.EveryN, 2))
    assert_close(executor(x), model(x)[1::2])


# Precision


def test_a_dtype_that_is_asked_for_is_honoured():
    def model(h):
        made = [make(2, dtype=FLOAT) for make in (torch.zeros, torch.ones, torch.rand)]
        drawn = distributions.Uniform(h.float(), h.float() + 1).sample()
        return [h + x for x in (h.to(FLOAT), drawn, *made)], torch.rand(2, dtype=HALF)

    sums, narrow = poptorch.inferenceModel(model)(torch.ones(2).half())
    assert [x.dtype for x in (*sums, narrow)] == [FLOAT] * 5 + [HALF]


def test_a_convolution_follows_its_input():
    for weights, given in ((FLOAT, HALF), (HALF, FLOAT)):
        layer, x = nn.Conv1d(2, 2, 2).to(weights), torch.randn(2, 3).to(given)
        assert_close(poptorch.inferenceModel(layer)(x), copy.deepcopy(layer).to(given)(x))


@pytest.mark.filterwarnings("ignore:torch.chain_matmul is deprecated")
def test_the_default_policy_narrows_products_and_widens_mixed_joins():
    index = (torch.tensor([0, 1, 2]),)

    @poptorch.autocast()
    def model(v, m, b, h):
        images = b, b.expand(3, 3, 3, 3), b.expand(3, 3, 3, 3, 3)
        narrowed = [
            *(torch.addbmm(m, b, b), torch.addmm(m, m, m), torch.addmv(v, m, v)),
            *(torch.addr(m, v, v), torch.baddbmm(b, b, b), torch.chain_matmul(m, m, m)),
            *(torch.mv(m, v), torch.conv_tbc(b, b, v), F.linear(m, m)),
            torch.convolution(b, b, None, [1], [0], [1], False, [0], 1),
            *(getattr(torch, f"conv{i}d")(x, x) for i, x in enumerate(images, 1)),
            *(getattr(torch, f"conv_transpose{i}d")(x, x) for i, x in enumerate(images, 1)),
        ]
        widened = [
            *(torch.addcdiv(h, v, h), torch.addcmul(h, h, v), torch.atan2(h, v)),
            *(torch.bilinear(h, h, b), torch.cross(h, v, 0), torch.dot(h, v)),
            *(torch.index_put(h, index, v), torch.stack([h, v]), torch.tensordot(h, v, 1)),
        ]
        return narrowed, widened

    options = poptorch.Options()
    options.Precision.halfFloatCasting(poptorch.HalfFloatCastingBehavior.FloatDowncastToHalf)
    inputs = torch.rand(3), torch.rand(3, 3), torch.rand(3, 3, 3), torch.ones(3).half()
    narrowed, widened = poptorch.inferenceModel(model, options)(*inputs)
    expected = model(*(x.float() for x in inputs))
    assert_close(narrowed, [x.half() for x in expected[0]], rtol=5e-3, atol=0)
    assert_close(widened, expected[1])


def test_a_policy_keeps_its_four_lists_and_an_empty_one_casts_nothing():
    for name in ("fp16", "fp32", "promote", "demote"):
        assert getattr(autocasting.default, name) == getattr(autocasting, f"default_{name}")
        assert getattr(autocasting.Policy(), name) == []
    assert autocasting.default_fp32 == autocasting.default_demote == []
    model, x = poptorch.autocast()(lambda x: (x @ x).softmax(0)), torch.randn(3, 3)
    options = poptorch.Options()
    options.Precision.autocastPolicy(autocasting.Policy())
    assert_close(poptorch.inferenceModel(model, options)(x), model(x))


def test_a_region_leaves_other_dtypes_alone():
    model = poptorch.autocast()(lambda *given: [x @ x for x in given])
    assert_infers_as_eager(model, torch.randn(2, 2).double(), torch.randint(9, (2, 2)))


def test_reductions_norms_and_losses_on_half_work_in_float32_inside():
    def model(x, labels):
        norms = F.layer_norm(x, [4096]), F.group_norm(x[:, None], 1), x.norm(), x.std()
        losses = F.l1_loss(x, 0 * x), F.mse_loss(x / 4, 0 * x), F.cross_entropy(x, labels)
        return x.mean(), x.logsumexp(1), (x / 256).softmax(1), *norms, *losses

    x, labels = torch.randint(600, (2, 4096)).half(), torch.tensor([1, 2])
    expected = tuple(y.half() for y in model(x.float(), labels))
    assert_close(poptorch.inferenceModel(model)(x, labels), expected)


def test_in_a_region_a_loss_whose_terms_overflow_half_is_finite():
    @poptorch.autocast()
    def model(x):
        poisson = F.poisson_nll_loss(x / 50, 0 * x)
        return poisson, F.mse_loss(x, 0 * x), F.kl_div(-x, x + 1, reduction="batchmean")

    x = F.pad(torch.tensor([600.0]), (0, 63))
    assert_close(poptorch.inferenceModel(model)(x.half()), tuple(y.half() for y in model(x)))


def test_half_attention_drops_its_share_and_uses_what_it_kept():
    layer, x = nn.MultiheadAttention(8, 1, dropout=0.25).half(), torch.randn(64, 8).half()
    y, weights = poptorch.inferenceModel(layer)(x, x, x)
    whole, kept = layer.eval()(x, x, x)[1], weights != 0
    assert kept.float().mean().item() == pytest.approx(0.75, abs=0.04)
    assert_close(weights, whole * kept / 0.75, rtol=5e-3, atol=1e-5)
    values = F.linear(x, layer.in_proj_weight[16:], layer.in_proj_bias[16:])
    assert_close(y, layer.out_proj(weights @ values), rtol=2e-3, atol=1e-3)


# The `poptorch` ops

IDENTITIES = {
    "nop": poptorch.nop,
    "print": poptorch.ipu_print_tensor,
    "memory": lambda x: poptorch.set_available_memory(x, 0.3),
    "input": lambda x: poptorch.set_overlap_for_input(input_tensor=x, mode=OverlapMode.NoOverlap),
    "output": lambda x: poptorch.set_overlap_for_output(x, OverlapMode.NoOverlap),
    "loss": lambda x: poptorch.identity_loss(x, "none"),
}


@pytest.mark.parametrize("identity", IDENTITIES.values(), ids=list(IDENTITIES))
def test_an_identity_runs_eagerly_with_its_gradient_and_wants_a_tensor(identity):
    x, seed = torch.randn(3, requires_grad=True), torch.randn(3)
    assert_close((identity(x), *torch.autograd.grad(identity(x), x, seed)), (x, seed))
    with pytest.raises(poptorch.Error, match=r"torch\.Tensor"):
        identity(1.0)


@pytest.mark.parametrize(
    "misuse",
    [
        lambda x: poptorch.identity_loss(x, "max"),
        lambda x: poptorch.set_available_memory(x, 1.5),
        lambda x: poptorch.serializedMatMul(x, x, "input_channels", 2),
        lambda x: poptorch.serializedMatMul(x, x, MatMulSerializationMode.ReducingDim, 2.0),
        lambda x: poptorch.serializedMatMul(x, 2.0, MatMulSerializationMode.Disabled),
        lambda x: poptorch.ipu_print_tensor(x, float_format="hex"),
    ],
)
def test_a_wrong_argument_is_an_assertion_error(misuse):
    with pytest.raises(AssertionError):
        misuse(torch.ones(2, 2))


@pytest.mark.parametrize("mode", MatMulSerializationMode)
def test_a_serialized_product_is_split_as_asked(mode):
    executor = poptorch.inferenceModel(lambda a, b: poptorch.serializedMatMul(a, b, mode, 2))
    executor.compile(torch.ones(4, 6), torch.ones(6, 10))
    (graph,) = executor._latest.executable.programs.values()
    parts = [(*n.inputs[0].shape, n.output.shape[1]) for n in graph.nodes if n.op == "MatMul"]
    split = {"InputChannels": (2, 6, 10), "ReducingDim": (4, 3, 10), "OutputChannels": (4, 6, 5)}
    assert parts == ([split[mode.name]] * 2 if mode.name in split else [(4, 6, 10)])


def test_the_layout_of_a_printed_tensor_can_be_chosen(capsys):
    class Net(nn.Linear):
        def forward(self, x):
            poptorch.ipu_print_tensor(x.long(), "short", True, 10, 1, separator=";")
            poptorch.ipu_print_tensor(x.long(), "whole", True, 0, max_line_width=0)
            poptorch.ipu_print_tensor(x[9], "e", digits=2, float_format="scientific")
            y = poptorch.ipu_print_tensor(super().forward(x), "y", print_gradient=False)
            return poptorch.identity_loss(y, "sum")

    poptorch.trainingModel(Net(1001, 1))(torch.arange(1001.0))
    short, whole, scientific, last = capsys.readouterr().err.splitlines()
    assert (short.replace(" ", ""), scientific) == ("short:(0;...;1000)", "e: 9.00e+00")
    assert re.findall(r"\d+", whole) == list(map(str, range(1001)))
    assert last.startswith("y: ")


def test_the_decoder_has_no_gradient():
    probs = torch.randn(3, 1, 2, requires_grad=True).log_softmax(2)
    found = poptorch.ctc_beam_search_decoder(probs, torch.tensor([3]))
    assert [x.dtype for x in found] == [FLOAT, torch.int32, torch.int32]
    assert not found[0].requires_grad


# Replicas and processes


def test_input_groups_shrink_the_batch_and_train_as_eager():
    options = poptorch.Options().replicationFactor(4)
    options.inputReplicaGrouping(2, CommGroupType.Consecutive)
    assert poptorch.DataLoader(options, range(12), 3).combinedBatchSize == 6
    model, batch = Loss(nn.Linear(3, 3)), torch.randn(2, 6, 3)
    reference = copy.deepcopy(model)
    poptorch.trainingModel(model, options, sgd(model.parameters()))(*batch)
    eager_step(reference, sgd(reference.parameters()), *batch)
    assert_close(model.state_dict(), reference.state_dict())


def test_input_groups_must_divide_the_replicas():
    options = poptorch.Options().replicationFactor(4)
    for size, kind in ((4, CommGroupType.All), (3, CommGroupType.Orthogonal)):
        with pytest.raises(ValueError, match="replicationFactor"):
            options.inputReplicaGrouping(size, kind)
    options.inputReplicaGrouping(2, CommGroupType.NoGrouping)
    assert poptorch.DataLoader(options, range(12), 3).combinedBatchSize == 12


def test_shuffled_shares_shift_on_alternate_epochs_and_streams_are_refused():
    class Stream(torch.utils.data.IterableDataset):
        def __iter__(self):
            return iter(range(4))

    options = poptorch.Options().randomSeed(5)
    group = options.Distributed.configureProcessId(1, 2)
    assert (group.distributed_process_id, group.num_distributed_processes) == (1, 2)
    loader = poptorch.DataLoader(options, range(11), 4, shuffle=True)
    generator = torch.Generator().manual_seed(5)
    for start in (4, 7, 4):
        assert_close(list(loader), [torch.randperm(11, generator=generator)[start : start + 4]])
    with pytest.raises(AssertionError, match="auto_distributed_partitioning"):
        poptorch.DataLoader(options, Stream())


# Torch's operations, in the forms that OpInfo does not sample

UNARY = (
    "abs acos asin atan ceil cos cosh exp expm1 floor frac log log10 log1p log2 neg "
    "reciprocal round rsqrt sigmoid sign sin sinh sqrt square tan tanh trunc t squeeze zero"
)
BINARY = "add sub mul div true_divide fmod remainder pow clamp_min clamp_max copy eq ge gt le lt ne"
INTEGER_OPERATORS = "add sub mul floordiv mod pow and or xor lshift rshift"


def test_in_place_methods_and_their_gradients():
    def model(x, y, index):
        calls = [(name,) for name in UNARY.split()] + [(name, y) for name in BINARY.split()]
        calls += [("addcdiv", x, y), ("addmm", x, y), ("clamp", 0.3, 0.6), ("cumsum", 1)]
        calls += [("cumprod", 0), ("fill", 2), ("masked_fill", y > 0.5, 2), ("unsqueeze", 1)]
        calls += [("index_fill", 1, index[0, :1], 2), ("index_put", (index[0],), y)]
        calls += [("scatter", 1, index, y), ("scatter_add", 1, index, y), ("transpose", 0, 1)]
        results = [x.clone() for _ in calls]
        for result, (name, *args) in zip(results, calls, strict=True):
            getattr(result, f"{name}_")(*args)
        fixed = x.detach() + 1  # torch has no gradient for the remaining ones.
        others = fixed.clone().acosh_(), (fixed - 1).atanh_(), fixed.clone().asinh_()
        return results, others, fixed.floor_divide_(y.detach())

    x, y = ((0.1 + 0.8 * torch.rand(3, 3)).requires_grad_() for _ in range(2))
    assert_matches_eager(model, x, y, torch.rand(3, 3).argsort())


def test_operators_and_their_in_place_forms():
    def model(a, b):
        names = INTEGER_OPERATORS.split()
        plain = [getattr(operator, f"__{name}__") for name in names]
        written = [getattr(operator, f"i{name}")(a.clone(), b) for name in names]
        logical = (a > 0).logical_and_(b > 1), (a > 0).logical_or_(b > 1), a.clone().bitwise_not_()
        return [(op(a, b), op(a, 3), op(3, b)) for op in plain], written, logical, ~a, a / b

    assert_matches_eager(model, torch.tensor([-7, 0, 5]), torch.tensor([2, 1, 3]))


def test_no_grad_acts_as_a_context_and_as_a_decorator():
    def model(x):
        with torch.no_grad():
            fixed = x.sin()
        return x * fixed * torch.no_grad()(torch.exp)(x)

    assert_matches_eager(model, torch.randn(3, requires_grad=True))


def test_bernoulli_and_uniform_distributions():
    def model(x):
        return distributions.Bernoulli(x).sample(), distributions.Uniform(-x, x).rsample()

    assert_matches_eager(model, torch.linspace(0.1, 0.9, 50).requires_grad_())


SIGNS, LABELS = torch.tensor([1.0, -1, 1]), torch.tensor([2, 0, 1])
ELEMENTWISE = (
    "L1Loss MSELoss SmoothL1Loss HuberLoss PoissonNLLLoss BCELoss BCEWithLogitsLoss SoftMarginLoss "
    "MultiLabelSoftMarginLoss"
)
LOSSES = {
    **{name: getattr(nn, name)() for name in ELEMENTWISE.split()},
    "KLDivLoss": nn.KLDivLoss(reduction="batchmean"),
    "CrossEntropyLoss": lambda y, t: nn.CrossEntropyLoss(t[0])(y, LABELS),
    "NLLLoss": lambda y, t: nn.NLLLoss(t[0], ignore_index=1)(y[None], LABELS[None]),
    "MultiMarginLoss": lambda y, t: nn.MultiMarginLoss()(y, LABELS),
    "MultiLabelMarginLoss": lambda y, t: nn.MultiLabelMarginLoss()(y[0], LABELS - 1),
    "GaussianNLLLoss": lambda y, t: nn.GaussianNLLLoss()(y, t, t + 1),
    "HingeEmbeddingLoss": lambda y, t: nn.HingeEmbeddingLoss()(y, SIGNS),
    "CosineEmbeddingLoss": lambda y, t: nn.CosineEmbeddingLoss()(y, t, SIGNS),
    "MarginRankingLoss": lambda y, t: nn.MarginRankingLoss(1)(y[0], t[0], SIGNS),
    "TripletMarginLoss": lambda y, t: nn.TripletMarginLoss()(y, t, t.T),
    "CTCLoss": lambda y, t: nn.CTCLoss()(y[:, None].log_softmax(2), LABELS[None, :1], [3], [1]),
}


@pytest.mark.parametrize("loss", LOSSES.values(), ids=list(LOSSES))
def test_every_torch_loss_is_a_mark(loss):
    model = Loss(nn.Sequential(nn.Linear(3, 3), nn.Sigmoid()), loss)
    assert_trains_as_eager(model, [torch.rand(2, 3, 3)])
