"""A loop is one node whatever its length, and computes what its unrolled steps would."""

import copy
import json

import onnx
import onnxruntime
import pytest
import torch
from safetensors.numpy import load_file
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import poptorch_like as poptorch
from poptorch_like.compiler.formats.stored_graph import read_graph, write_graph
from poptorch_like.compiler.records import FormatError
from poptorch_like.ops.ir import Origin
from poptorch_like.ops.ir.loop_builder import LoopBuilder
from poptorch_like.ops.loops import scan
from tests.oracle import assert_trains_as_eager, eager_step, sgd


class Running(nn.Module):
    """Its loss is the mean square of `use(layer, x)`."""

    def __init__(self, layer, use=lambda layer, x: layer(x)[0]):
        super().__init__()
        self.layer, self.use = layer, use

    def forward(self, x):
        return poptorch.identity_loss(self.use(self.layer, x).float().square().mean(), "none")


def batches(*shape):
    return [(torch.randn(shape),) for _ in range(2)]


def op_counts(wrapper):
    return {name: program.op_counts for name, program in wrapper._latest.programs.items()}


@pytest.mark.parametrize("batch", [1, 3])
def test_both_directions_of_a_layer_train(fusion, batch):
    model = Running(nn.GRU(3, 5, bidirectional=True, batch_first=True))
    assert_trains_as_eager(model, batches(batch, 7, 3))


def test_the_programs_do_not_grow_with_the_length(monkeypatch):
    monkeypatch.setenv("POPTORCH_FUSION", "never")
    short, long = (
        assert_trains_as_eager(Running(nn.LSTM(3, 4)), batches(steps, 2, 3)) for steps in (9, 90)
    )
    assert op_counts(short) == op_counts(long)
    assert op_counts(long)["gradient"]["Scan"] == 2


def in_a_branch(layer, x):
    return poptorch.cond(x[0, 0, 0] > 0, lambda: layer(x)[0], [], lambda: x * layer.bias_ih_l0, [])[
        0
    ]


@pytest.mark.parametrize("use", [lambda layer, x: layer(x)[0], in_a_branch])
def test_a_weights_gradient_is_one_matmul_after_the_loop(use):
    x = torch.rand(9, 2, 3)
    trainer = assert_trains_as_eager(Running(nn.RNN(3, 3), use), [(x,), (-x,)])
    program = trainer._latest.portable.programs["gradient"]
    bodies = [body for node in program.nodes for body in node.bodies.values()]
    assert [[node.op for node in body.nodes].count("MatMul") for body in bodies] == [1, 1]


def test_a_loop_that_is_recomputed_keeps_nothing_for_backward():
    def use(layer, x):
        return poptorch.recomputationCheckpoint(layer(x)[0]).sin()

    trainer = assert_trains_as_eager(Running(nn.GRU(3, 4), use), batches(5, 2, 3))
    loops = [x for x in trainer._latest.executable.programs["gradient"].nodes if x.op == "Scan"]
    assert [node.origin.recomputed for node in loops] == [False, True, False]
    assert [value.shape for value in loops[0].outputs] == [(2, 4), (5, 2, 4)]


def test_the_results_of_a_loop_can_be_anchored_but_its_step_has_no_names():
    model, x = Running(nn.RNN(3, 4)), torch.randn(5, 2, 3)
    expected, options = model.layer(x)[0], poptorch.Options()
    options.anchorTensor("states", "layer/LoopStack:0")
    trainer = poptorch.trainingModel(model, options)
    trainer(x)
    assert_close(trainer.getAnchoredTensor("states"), expected)
    assert not any("Tanh" in name for name in trainer.getTensorNames())


def test_the_count_of_a_for_loop_and_the_frames_of_ctc_may_vary():
    class Aligned(nn.Linear):
        def forward(self, x, frames):
            (y,) = poptorch.for_loop(x.shape[0], lambda y: y.sin() + self.weight[0], [x])
            scores, targets = super().forward(y).log_softmax(2), torch.tensor([[1, 1], [2, 3]])
            return nn.functional.ctc_loss(scores, targets, frames, torch.tensor([2, 1]))

    steps = [(torch.randn(n, 2, 3), torch.tensor([n, n - 2])) for n in (6, 4, 19)]
    options = poptorch.Options().varyingDimensions(x=0)
    assert "1 of 1 kept" in assert_trains_as_eager(Aligned(3, 4), steps, options=options).summary()


def test_one_compilation_serves_every_length():
    model, options = Running(nn.LSTM(3, 4)), poptorch.Options().varyingDimensions(x=0)
    steps = [(torch.randn(length, 2, 3),) for length in (9, 2, 30)]
    assert "1 of 1 kept" in assert_trains_as_eager(model, steps, options=options).summary()


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpoint_runs_the_loop_again(reentrant):
    def use(layer, x):
        x = x * layer.bias_hh_l0[0]
        return checkpoint(lambda x: layer(x)[0], x, use_reentrant=reentrant)

    assert_trains_as_eager(Running(nn.GRU(3, 4), use), batches(5, 2, 3))


@pytest.mark.parametrize("twice", [False, True])
def test_forward_may_differentiate_a_loop(twice):
    def use(layer, x):
        x = x.clone().requires_grad_()
        y = layer(x)[0]
        return y.mean() + torch.autograd.grad(y.sum(), x, None, True, create_graph=twice)[0]

    assert_trains_as_eager(Running(nn.GRU(3, 4), use), batches(4, 2, 3))


def test_a_weight_behind_an_unused_result_gets_no_gradient():
    def use(layers, x):
        def step(carried, entries):
            a, b, c = carried
            return [layers[0](b) + entries[0], layers[1](a).tanh(), layers[2](c + a)], []

        return scan(step, [x[0]] * 3, [x])[0][0]

    def decaying(parameters):
        return torch.optim.SGD(parameters, lr=0.1, weight_decay=0.5)

    model = Running(nn.ModuleList(nn.Linear(3, 3) for _ in range(3)), use)
    assert_trains_as_eager(model, batches(5, 2, 3), decaying)


def test_loops_nest_and_may_hand_on_outer_tensors(fusion):
    def use(layer, x):
        def outer(carried, entries):
            def inner(state, rows):
                return [layer(state[0] + rows[0]).tanh() * entries[0][0]], [layer.bias]

            (last,), (biases,) = scan(inner, carried, entries, reverse=True)
            return [last], [last + biases]

        return scan(outer, [x[0, 0]], [x * layer.bias])[1][0]

    assert_trains_as_eager(Running(nn.Linear(3, 3), use), batches(4, 5, 3))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_a_layer_runs_under_autocast(dtype):
    def use(layer, x):
        with torch.autocast("cpu", dtype):
            return layer(x)[0]

    assert_trains_as_eager(Running(nn.GRU(3, 4), use), batches(5, 2, 3), rtol=0.02, atol=2e-3)


@pytest.mark.parametrize("varying", [False, True])
def test_a_saved_executable_and_an_export_hold_standard_loops(tmp_path, varying):
    model, x = Running(nn.GRU(3, 4, bidirectional=True)), torch.randn(6, 2, 3)
    reference, options = copy.deepcopy(model), poptorch.Options()
    options = options.varyingDimensions(x=0) if varying else options
    trainer = poptorch.trainingModel(model, options, sgd(model.parameters()))
    trainer.compileAndExport(tmp_path / "saved", x, export_model=False)
    trainer.exportStep(tmp_path / "step")
    x = torch.randn(11, 2, 3) if varying else x
    loss = eager_step(reference, sgd(reference.parameters()), x)

    loaded = poptorch.trainingModel(model, options, sgd(model.parameters()))
    loaded.loadExecutable(tmp_path / "saved")
    assert_close(loaded(x), loss)
    assert_close(model.state_dict(), reference.state_dict())

    exported = onnx.load(tmp_path / "step/step.onnx")
    onnx.checker.check_model(exported, full_check=True)
    assert [node.op_type for node in exported.graph.node].count("Scan") == 4
    assert __file__.encode() not in exported.SerializeToString()
    manifest = json.loads((tmp_path / "step/manifest.json").read_text())
    feeds = load_file(tmp_path / "step/state.safetensors") | {manifest["inputs"][0]: x.numpy()}
    session = onnxruntime.InferenceSession(exported.SerializeToString())
    for name, weight in reference.state_dict().items():
        (found,) = session.run([f"next/weight/{name}"], feeds)
        assert_close(torch.from_numpy(found), weight)


@pytest.mark.parametrize("side", ["input", "output"])
def test_a_stored_loop_that_does_not_fit_its_body_is_refused(side):
    g = LoopBuilder()
    loop = g.open_loop(5)
    doubled = g.stacked(loop, g.entry(loop, g.input("x", torch.float32, (5, 3))) * 2)
    g.close_loop(loop)
    graph = g.finish({"y": doubled})
    data = write_graph(graph, "doubling", lambda origin: 0)
    assert str(read_graph(data, [Origin()])) == str(graph)
    model = onnx.load_from_string(data)
    (node,) = (node for node in model.graph.node if node.op_type == "Scan")
    body = onnx.helper.get_node_attr_value(node, "body")
    getattr(body, side)[0].type.tensor_type.shape.dim[0].dim_value = 300
    with pytest.raises(FormatError):
        read_graph(model.SerializeToString(), [Origin()])


def test_beam_search_serves_every_number_of_frames():
    def decode(probs, lengths):
        return poptorch.ctc_beam_search_decoder(probs, lengths, beam_width=4, top_paths=2)

    runner = poptorch.inferenceModel(decode, poptorch.Options().varyingDimensions(probs=0))
    for frames in (6, 11):
        batch = torch.randn(frames, 2, 3).log_softmax(2), torch.tensor([frames, 4])
        assert_close(runner(*batch), decode(*batch))
    assert "1 of 1 kept" in runner.summary()


def test_a_hook_cannot_store_a_gradient_from_inside_a_loop():
    layer = nn.Linear(4, 4)
    layer.register_full_backward_hook(lambda module, _, grads: setattr(module, "last", grads[0]))
    model = Running(layer, lambda layer, x: poptorch.for_loop(9, layer, [x])[0])
    trainer = poptorch.trainingModel(model, optimizer=sgd(model.parameters()))
    with pytest.raises(poptorch.Error, match=r"differs in each step(.|\n)*loop in Python"):
        trainer(torch.randn(2, 4))


def test_a_custom_backward_cannot_differentiate_a_loop_twice():
    class Recomputed(torch.autograd.Function):
        @staticmethod
        def forward(ctx, layer, x):
            ctx.layer = layer
            ctx.save_for_backward(x)
            return layer(x)[0]

        @staticmethod
        @torch.enable_grad()
        def backward(ctx, grad):
            x = ctx.saved_tensors[0].detach().requires_grad_()
            return None, torch.autograd.grad(ctx.layer(x)[0], x, grad, create_graph=True)[0]

    layers = nn.ModuleList([nn.Linear(4, 4), nn.LSTM(4, 4)])
    model = Running(layers, lambda layers, x: Recomputed.apply(layers[1], layers[0](x)))
    trainer = poptorch.trainingModel(model, optimizer=sgd(model.parameters()))
    with pytest.raises(poptorch.Error, match=r"this loop twice(.|\n)*LSTMCell"):
        trainer(torch.randn(16, 2, 4))
