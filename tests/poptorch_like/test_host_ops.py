import collections
import copy
import itertools
import re

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import poptorch_like as poptorch


@pytest.mark.parametrize("fusion", ["never", "always"])
def test_cpu_runs_on_every_micro_batch(fusion, monkeypatch, tmp_path):
    monkeypatch.setenv("POPTORCH_FUSION", fusion)
    seen = []

    def split(x, y):
        seen.append(x)
        return torch.from_numpy(x.numpy() * 2), (x + y).argmax(1)

    host = poptorch.CPU(split, "split")
    ones = poptorch.CPU(lambda: torch.ones(3), "ones")

    def model(x):
        kept = x.sin()
        doubled, index = host(kept, x)
        again, _ = host(doubled + ones(), kept)
        return again * kept, index

    for outcome in ("miss", "hit"):
        options = poptorch.Options().deviceIterations(2).enableExecutableCaching(str(tmp_path))
        compiled, x = poptorch.inferenceModel(model, options), torch.randn(4, 3)
        compiled.compile(x)
        expected = model(x)
        seen.clear()
        assert_close(compiled(x), expected)
        assert_close(torch.cat(seen[::2]), x.sin())
        assert f"Cache: {outcome}" in compiled.summary()


class Frozen(nn.Module):
    def __init__(self, detach=True):
        super().__init__()
        self.stem, self.fixed, self.head = nn.Linear(3, 3), nn.Linear(3, 3), nn.Linear(3, 1)
        self.first = poptorch.CPU(self.fixed, "a submodule")
        self.second = poptorch.CPU(nn.Linear(3, 3), "a module of its own")
        self.detach = detach

    def forward(self, x):
        x = self.stem(x)
        features = self.second(self.first(x.detach() if self.detach else x))
        return poptorch.identity_loss(self.head(x * features).square(), "mean")


def test_a_model_trains_around_modules_on_the_cpu():
    net, x = Frozen(), torch.randn(4, 3)
    eager = copy.deepcopy(net)
    options = poptorch.Options()
    options.Training.gradientAccumulation(2)
    trainer, sgd = poptorch.trainingModel(net, options), torch.optim.SGD(eager.parameters(), 0.01)
    for _ in range(2):
        trainer(x)
        sgd.zero_grad()
        eager(x).backward()
        sgd.step()
    assert_close(net.state_dict(), eager.state_dict())


def test_stages_share_one_device_with_a_warning():
    net, x = Frozen(), torch.randn(4, 3)
    poptorch.BeginBlock(net.head, ipu_id=1)
    options = poptorch.Options().deviceIterations(2).useDevices(["cpu:0", "cpu:1"])
    with pytest.warns(UserWarning, match="one device"):
        assert_close(poptorch.inferenceModel(net, options)(x).mean(), net(x).detach())


def test_what_cpu_cannot_do_is_refused(tmp_path):
    x = torch.ones(3)
    with pytest.raises(poptorch.Error, match="gradient cannot pass"):
        poptorch.trainingModel(Frozen(detach=False))(x)
    net = Frozen()
    net.first = poptorch.CPU(lambda x: net.stem(x), "has trained weights")
    with pytest.raises(poptorch.Error, match="gradient cannot pass"):
        poptorch.trainingModel(net)(x)
    with pytest.raises(poptorch.Error, match="not among its arguments"):
        poptorch.inferenceModel(lambda x: poptorch.CPU(lambda: x, "closure")())(x)
    host = poptorch.CPU(lambda x: x[x > 0], "positives")
    with pytest.raises(poptorch.Error, match="branch of cond"):
        poptorch.inferenceModel(lambda x: poptorch.cond(x[0] > 0, host, [x], host, [x]))(x)
    model = poptorch.inferenceModel(lambda x: host(x))
    with pytest.raises(poptorch.Error, match=r"returned \(float32\[3\]\)"):
        model(x)
    for write in (model.save, model.exportStep):
        with pytest.raises(poptorch.Error, match="Python on the host"):
            write(tmp_path / "file")


def test_the_decoder_finds_the_most_likely_labellings():
    probs, lengths = torch.randn(4, 2, 3).log_softmax(2), torch.tensor([4, 3])

    def decode(probs, lengths):
        return poptorch.ctc_beam_search_decoder(probs, lengths, blank=1, top_paths=5)

    model = poptorch.inferenceModel(decode)
    scores, sizes, labels = model(probs, lengths)
    assert_close((scores, sizes, labels), decode(probs, lengths))
    for sample, length in enumerate(lengths):
        totals = collections.Counter()
        for path in itertools.product(range(3), repeat=length):
            collapsed = tuple(label for label, _ in itertools.groupby(path) if label != 1)
            totals[collapsed] += float(probs[range(length), sample, path].sum().exp())
        for rank, (path, total) in enumerate(totals.most_common(5)):
            assert sizes[sample, rank] == len(path)
            assert labels[sample, rank].tolist() == [*path, 0, 0, 0, 0][:4]
            assert_close(scores[sample, rank].exp(), torch.tensor(total))
    with pytest.raises(poptorch.Error, match="probs has 4 frames"):
        model(probs, lengths + 1)


def prefix_search(frames, width):
    """For each path that survives, its probabilities of ending in a blank and of not doing so."""
    beam = {(): (1, 0)}
    for frame in frames.double().exp().tolist():
        grown = collections.defaultdict(lambda: [0, 0])
        for path, (closed, open_) in beam.items():
            grown[path][0] += (closed + open_) * frame[0]
            for label, p in enumerate(frame[1:], start=1):
                repeats = path[-1:] == (label,)
                grown[path][1] += open_ * p * repeats
                grown[*path, label][1] += (closed + open_ * (not repeats)) * p
        beam = dict(sorted(grown.items(), key=lambda item: -sum(item[1]))[:width])
    return beam


def test_paths_that_leave_a_narrow_beam_and_return_are_merged(fusion, tmp_path):
    probs, lengths = torch.randn(30, 6, 3).log_softmax(2), torch.tensor([30, 30, 30, 30, 17, 0])
    model = poptorch.inferenceModel(lambda *x: poptorch.ctc_beam_search_decoder(*x, 0, 4, 4))
    scores, sizes, labels = model(probs, lengths)
    for i, length in enumerate(lengths):
        for rank, (path, parts) in enumerate(prefix_search(probs[:length, i], 4).items()):
            assert labels[i, rank, : sizes[i, rank]].tolist() == list(path)
            assert_close(scores[i, rank], torch.tensor(float(sum(parts))).log())
    model.exportStep(tmp_path)


def test_a_narrow_beam_follows_a_clear_signal():
    probs = (functional.one_hot(torch.tensor([2, 2, 0, 2, 1]), 3) * 9.0).log_softmax(1)
    _, sizes, labels = poptorch.ctc_beam_search_decoder(probs[:, None], torch.tensor([5]), 0, 1)
    assert labels[0, 0, : sizes[0, 0]].tolist() == [2, 2, 1]


@pytest.mark.parametrize("recomputed", [False, True])
def test_a_tensor_and_its_gradient_print_for_each_micro_batch(recomputed, capsys):
    def shown(x):
        return poptorch.ipu_print_tensor(x, "h", digits=1, float_format="fixed").square()

    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.weight = nn.Parameter(torch.ones(2))

        def forward(self, x):
            x = x * self.weight
            x = checkpoint(shown, x, use_reentrant=False) if recomputed else shown(x)
            return poptorch.identity_loss(x, "sum")

    options = poptorch.Options()
    options.Training.gradientAccumulation(2)
    poptorch.trainingModel(Net(), options)(torch.tensor([1.0, 2, 3, 4]))
    assert capsys.readouterr().err.splitlines() == [
        *("h: (1.0, 2.0)", "h_gradient: (2.0, 4.0)", "h: (3.0, 4.0)", "h_gradient: (6.0, 8.0)")
    ]


def test_only_the_branch_that_is_taken_prints(capsys):
    def branch(title):
        return lambda x: poptorch.ipu_print_tensor(x, title, open_bracket="<", close_bracket=">")

    def model(x):
        poptorch.ipu_print_tensor(torch.tensor(7))
        return poptorch.cond(x > 0, branch("yes"), [x], branch("no"), [x])

    poptorch.inferenceModel(model, poptorch.Options().deviceIterations(2))(torch.tensor([1, -1]))
    assert capsys.readouterr().err == "7\nyes: <1>\n7\nno: <-1>\n"


def test_a_call_with_bad_data_still_prints(capsys):
    model = poptorch.inferenceModel(lambda x, i: x[poptorch.ipu_print_tensor(i, "index")])
    with pytest.raises(IndexError):
        model(torch.ones(3), torch.tensor([5]))
    assert capsys.readouterr().err == "index: (5)\n"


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


def test_each_row_is_printed_on_its_own_line_between_brackets_on_theirs(capsys):
    def model(x):
        poptorch.ipu_print_tensor(x.view(2, 2, 3), "cube")
        poptorch.ipu_print_tensor(x.view(6, 2), "", True, 4, 1, 80, 4, "auto", " ", "[", "]")
        poptorch.ipu_print_tensor(x[:5], "long", max_line_width=15)
        return poptorch.ipu_print_tensor(x[:0], "empty")

    poptorch.inferenceModel(model)(torch.arange(12))
    assert capsys.readouterr().err.splitlines() == [
        *("cube: (", " (", "  ( 0,  1,  2),", "  ( 3,  4,  5)", " ),"),
        *(" (", "  ( 6,  7,  8),", "  ( 9, 10, 11)", " )", ")"),
        *("[", " [ 0  1]", " ...", " [10 11]", "]"),
        *("long: (0, 1, 2,", "       3, 4)", "empty: ()"),
    ]


def test_the_decoder_has_no_gradient():
    probs = torch.randn(3, 1, 2, requires_grad=True).log_softmax(2)
    found = poptorch.ctc_beam_search_decoder(probs, torch.tensor([3]))
    assert [x.dtype for x in found] == [torch.float32, torch.int32, torch.int32]
    assert not found[0].requires_grad
