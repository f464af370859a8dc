import pytest
import torch

import poptorch_like as poptorch
from poptorch_like import ConfigFileError, Options, OutputMode

LINES = [
    "deviceIterations(4).outputMode(poptorch.AnchorMode.EveryN, output_return_period=2)",
    "Training.gradientAccumulation(8)",
    'setExecutionStrategy(poptorch.ShardedExecution(poptorch.Stage("a#").ipu(1)))',
    "TensorLocations.setWeightLocation(poptorch.TensorLocationSettings().useOnChipStorage(False))",
    '_Popart.set("any", {"key": [-1.5, torch.half, None]})',
    "replication_factor = 2",
]
TEXT = "\n".join(LINES)


def expected():
    options = Options().deviceIterations(4).outputMode(OutputMode.EveryN, 2).replicationFactor(2)
    options.Training.gradientAccumulation(8)
    options.setExecutionStrategy(poptorch.ShardedExecution(poptorch.Stage("a#").ipu(1)))
    location = poptorch.TensorLocationSettings().useOnChipStorage(False)
    options.TensorLocations.setWeightLocation(location)
    options._Popart.set("any", {"key": [-1.5, torch.half, None]})
    return options.toDict()


@pytest.fixture
def load(tmp_path):
    def run(content, options=None):
        path = tmp_path / "my.conf"
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return (options or Options()).loadFromFile(path)

    return run


SPELLINGS = {
    "plain": TEXT,
    **{name: TEXT.encode(name) for name in ("utf-8-sig", "utf-16", "utf-32")},
    "windows": "\r\n".join(LINES),
    "old-mac": "\r".join(LINES),
    "indented": "\n \n".join(f"\t\xa0 {line}\t" for line in LINES),
    "comments": "\n".join(f"# 設定 (\u2028 x\n{line}  # größe '" for line in LINES),
    "legacy-comment": "# größe\n".encode("cp1252") + TEXT.encode(),
    "semicolons": ";\n".join(LINES) + ";",
    "prefixed": "\n".join(f"options.{line}" for line in LINES),
}


@pytest.mark.parametrize("content", SPELLINGS.values(), ids=list(SPELLINGS))
def test_every_spelling_reads_the_same(load, content):
    assert load(content).toDict() == expected()


def test_loads_accumulate(load):
    options = load("replicationFactor(3)", load("deviceIterations(2)"))
    assert (options.device_iterations, options.replication_factor) == (2, 3)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("anchorMode(poptorch.AnchorMode.All", "SyntaxError"),
        ("deviceIteration(2)", "nearest valid name is deviceIterations"),
        ("gradientAccumulation(2)", "nearest valid name is Training.gradientAccumulation"),
        ("outputMode(poptorch.OutputMode.all)", "nearest valid name is All"),
        ("useIpuModel(true)", "nearest valid name is True"),
        ("device_iteration = 2", "nearest valid name is device_iterations"),
        ("deviceIterations(0)", "at least 1"),
        ("deviceIterations", "one call on each line"),
        ("poptorch.ShardedExecution()", "one call on each line"),
        ("\x1b[1mdeviceIterations(2)", "non-printable character"),
        ("deviceIterations(2)\0", "null bytes"),
        ("import os", "one call on each line"),
        ("deviceIterations(2 ** 2)", "Only literals"),
        ("logDir(open('x'))", "Unknown name 'open'"),
        ("logDir(torch.load('x'))", "Unknown name 'load'"),
        ("logDir(options.__class__)", "Unknown name '__class__'"),
        ("logDir('x'.upper())", "Unknown name 'upper'"),
        ("clone().deviceIterations(2)", "Unknown name 'clone'"),
        pytest.param(f"_Popart.set('a', {'[' * 60}{']' * 60})", "over 50 deep", id="deep"),
        pytest.param("logDir(" + "[" * 9999, "nested", id="deeper"),
    ],
)
def test_a_mistake_is_located_and_changes_nothing(load, line, message):
    options = Options()
    with pytest.raises(ConfigFileError, match=message) as caught:
        load(f"syncPattern(poptorch.SyncPattern.SinglePipeline)\n\n{line}", options)
    assert all(part in str(caught.value) for part in ("line 3 of", "my.conf", line[:30]))
    assert (options.toDict(), options._hint_names()) == (Options().toDict(), [])


def test_a_huge_file_or_a_garbled_string_is_refused(load):
    with pytest.raises(ConfigFileError, match="over 1 MB"):
        load("#" * 2**21)
    with pytest.raises(ConfigFileError, match="Save the file as UTF-8"):
        load("modelName('größe')".encode("cp1252"))


def test_json_and_the_default_options(monkeypatch):
    text = '{"outputMode": ["OutputMode.EveryN", 2], "Training.gradientAccumulation": 3}'
    given = Options().from_json(text).from_json('{"modelName": "a.b"}')
    monkeypatch.setenv("POPTORCH_DEFAULT_OPTIONS", text)
    for options in (given, Options()):
        assert (options.output_mode, options.output_return_period) == (OutputMode.EveryN, 2)
        assert options.Training.gradient_accumulation == 3
    assert given.model_name == "a.b"
    for mistake in ("{oops", '{"deviceIteration": 2}', '{"deviceIterations": 0}'):
        monkeypatch.setenv("POPTORCH_DEFAULT_OPTIONS", mistake)
        with pytest.raises(poptorch.Error, match="POPTORCH_DEFAULT_OPTIONS"):
            Options()
