"""What the CUDA back end launches, and what NVRTC makes of it. None of this needs a GPU."""

import re
import warnings

import pytest
import torch
from torch import nn

import poptorch_like as poptorch
from benchmarks.workloads import named
from poptorch_like.compiler.backends import base
from poptorch_like.compiler.backends.cuda import kernels, nvrtc
from poptorch_like.compiler.executable import KernelLaunch
from tests.oracle import Loss

pytestmark = pytest.mark.skipif(nvrtc.version() is None, reason="NVRTC is not installed")


@pytest.fixture
def sources(monkeypatch):
    """Collects the kernels' sources, in place of building them."""
    found = {}

    def build(kernels, architecture):
        found.update(kernels)
        return dict.fromkeys(kernels, b"")

    monkeypatch.setattr(nvrtc, "build", build)
    return found


def offline():
    return poptorch.Options().useOfflineIpuTarget().useDevices(["cuda"])


def programs_of(model, *batch, optimizer=None, options=None):
    trainer = poptorch.trainingModel(model, options or offline(), optimizer)
    trainer.compile(*batch)
    return trainer._latest.programs


def launches_of(function, *inputs):
    scorer = poptorch.inferenceModel(function, offline())
    scorer.compile(*inputs)
    return scorer._latest.programs["forward"].launches


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_norm_and_its_neighbours_are_one_launch_of_16_byte_accesses(dtype, sources):
    def function(x, y):
        return nn.functional.layer_norm(x + y.relu(), [512]).softmax(-1)

    x, y = (torch.zeros(64, 512, dtype=dtype) for _ in range(2))
    (launch,) = launches_of(function, x, y)
    assert launch.bytes_moved == 3 * x.nbytes
    ptx = nvrtc.compile_source(sources[launch.kernel], "sm_90").ptx
    accesses = re.findall(r"\b(?:ld|st)\.(?!param|shared)\S+", ptx)
    assert sorted(access[:12] for access in accesses) == ["ld.global.v4"] * 2 + ["st.global.v4"]
    assert "shfl.sync" in ptx


LARGE = {
    "column sum": lambda x: x.sum(0),
    "narrow column sum": lambda x: x.view(-1, 4).sum(0),
    "norm": lambda x: x.norm(),
    "few long rows": lambda x: x.view(3, -1).softmax(-1),
    "channel sum": lambda x: x.view(-1, 3, 32, 32).sum((0, 2, 3)),
    "pad": lambda x: nn.functional.pad(x[None], (0, 0, 0, 0, 1, 1)),
    "pooling": lambda x: nn.functional.max_pool2d(x.view(1, 6, -1, 512), 3, 2),
    "small table": lambda x: torch.zeros(2, 768).index_add(0, (x[:, 0] > 0).long(), x),
    "large table": lambda x: torch.zeros(9000, 768).index_add(0, x[:, 0].long(), x),
}


@pytest.mark.parametrize("function", LARGE.values(), ids=list(LARGE))
def test_no_kernel_moves_megabytes_on_a_few_blocks(function, sources):
    launches = launches_of(function, torch.zeros(4096, 768))
    assert sum(launch.bytes_moved for launch in launches) > 12e6
    assert all(launch.blocks >= 132 for launch in launches if launch.bytes_moved > 2e6)


@pytest.mark.parametrize(("rows", "is_wide"), [(2**10, False), (2**21, True)])
def test_indices_have_64_bits_only_where_they_need_them(rows, is_wide, sources):
    (launch,) = launches_of(lambda x, y: x > y, torch.zeros(rows, 1), torch.zeros(1, 2**10 + 8))
    assert launch.bytes_moved > rows * 2**10
    assert ("const int64_t column" in sources[launch.kernel]) == is_wide
    assert nvrtc.compile_source(sources[launch.kernel], "sm_90").cubin


@pytest.mark.parametrize(
    ("make_optimizer", "count"),
    [
        (lambda weights: torch.optim.SGD(weights, 0.1), 1),
        # One launch moves the step counters on, which every block of the next one depends on.
        (torch.optim.AdamW, 2),
        (lambda weights: poptorch.optim.AdamW(weights, max_grad_norm=1.0), 3),
    ],
    ids=["sgd", "adam", "clipped"],
)
def test_the_update_takes_few_launches_and_one_loop_body(make_optimizer, count, sources):
    net = nn.Sequential(*(nn.Linear(16 * n, 16 * n + 16) for n in range(1, 13)))
    batch = torch.zeros(4, 16), torch.zeros(4, 208)
    update = programs_of(Loss(net), *batch, optimizer=make_optimizer(net.parameters()))["update"]
    assert update.op_counts == {"Launch": count}
    assert sources[update.launches[-1].kernel].count("void nest") == 1


def test_batch_norm_reads_its_input_once_for_the_statistics(sources):
    x = torch.zeros(2**16, 64)
    launches = launches_of(lambda x: nn.functional.batch_norm(x, None, None, training=True), x)
    assert sum(launch.bytes_moved for launch in launches) < 3.1 * x.nbytes


def test_a_half_gradient_goes_straight_from_its_matmul_to_the_update(sources):
    class Mixed(nn.Linear):
        def forward(self, x):
            with torch.autocast("cpu", torch.bfloat16):
                return super().forward(x).float()

    x = torch.zeros(8, 64)
    programs = programs_of(Loss(Mixed(64, 64)), x, x)
    assert programs["update"].inputs["gradient/net.weight"].dtype == torch.bfloat16
    options = offline()
    options.Training.gradientAccumulation(2)
    programs = programs_of(Loss(Mixed(64, 64)), x, x, options=options)
    assert programs["update"].inputs["gradient/net.weight"].dtype == torch.float32


def test_a_table_that_outgrows_a_kernels_parameters_takes_more_launches(sources):
    launches = launches_of(lambda xs: [x + 1 for x in xs], [torch.zeros(8) for _ in range(700)])
    assert sum(len(launch.outputs) for launch in launches) == 700
    assert all(len(launch.pointers) + len(launch.sizes) <= 4095 for launch in launches)


def test_time_steps_share_their_kernels(sources):
    class Recurrent(nn.LSTM):
        def forward(self, x):
            return super().forward(x)[0]

    x, target = torch.zeros(40, 4, 8), torch.zeros(40, 4, 16)
    launches = programs_of(Loss(Recurrent(8, 16)), x, target)["gradient"].launches
    assert len(launches) <= 10
    assert len(sources) <= 12


ARCHITECTURES = ["sm_80", "sm_90", "sm_120"]


@pytest.mark.parametrize(
    ("name", "architecture"),
    [
        ("encoder:layers=1", "sm_80"),
        ("resnet18:batch=8,side=64", "sm_90"),
        ("llama:layers=1", "sm_120"),
        *(
            pytest.param(name, architecture, marks=pytest.mark.slow)
            for name in ("encoder", "resnet18", "llama", "llama:layers=2,width=4096,heads=32")
            for architecture in ARCHITECTURES
        ),
    ],
)
def test_nvrtc_builds_a_models_kernels_without_spills(name, architecture, sources):
    model = named(name).model()
    programs_of(model, *named(name).batch(), optimizer=torch.optim.Adam(model.parameters()))
    log = nvrtc.compile_source("".join(sources.values()), architecture).log
    assert log.count("Compiling entry function") == len(sources)
    assert set(re.findall(r"(\d+) bytes spill", log)) == {"0"}


def test_kernels_are_built_once_for_other_sizes_too(monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    built, compile_source = [], nvrtc.compile_source
    monkeypatch.setattr(nvrtc, "compile_source", lambda *x: built.append(x) or compile_source(*x))
    for rows in (8, 24):
        launches_of(lambda x: x.softmax(-1), torch.zeros(rows, 64))
    assert len(built) == 1
    (cubin,) = tmp_path.rglob("*.cubin")
    cubin.write_bytes(cubin.read_bytes()[:-100])
    launches_of(lambda x: x.softmax(-1), torch.zeros(8, 64))
    assert len(built) == 2


def test_the_executable_cache_keeps_launches_and_cubins(tmp_path):
    model, x = Loss(nn.Linear(4, 4)), torch.zeros(2, 4)
    options = offline().enableExecutableCaching(str(tmp_path))
    first = programs_of(model, x, x, options=options)
    with pytest.MonkeyPatch.context() as patch:
        patch.delattr(nvrtc, "build")
        assert programs_of(model, x, x, options=options) == first
    assert all(isinstance(launch, KernelLaunch) for launch in first["update"].launches)
    assert all(cubin.startswith(b"\x7fELF") for cubin in first["update"].cubins.values())


FAILURES = {
    "NVRTC was not found": (nvrtc, "version", lambda: None),
    "cannot compile for sm_90": (nvrtc, "_OPTIONS", ("--from-a-later-release",)),
    "NvrtcError": (nvrtc, "PRELUDE", "not CUDA C"),
    "ZeroDivisionError": (kernels, "fuse", lambda *_: 1 / 0),
}


@pytest.mark.parametrize("cause", FAILURES)
def test_a_failure_leaves_standard_ops_and_one_warning(cause, monkeypatch):
    monkeypatch.setenv("POPTORCH_VERIFY", "0")
    monkeypatch.setattr(*FAILURES[cause])
    base._warn_once.cache_clear()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for rows in (2, 3):
            x = torch.zeros(rows, 4)
            programs = programs_of(Loss(nn.Linear(4, 4)), x, x)
    assert [bool(re.search(cause, str(w.message))) for w in caught] == [True]
    assert not any("Launch" in program.op_counts for program in programs.values())
