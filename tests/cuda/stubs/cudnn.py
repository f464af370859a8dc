"""cuDNN's backend API, computed by torch from the very descriptors that the product builds.

It runs an operation graph one operation at a time, on memory viewed by the descriptors' strides.
It cannot show whether cuDNN recognises a graph: `test_real_cudnn.py` asks the real library.
"""

import itertools
from ctypes import CFUNCTYPE, c_int, c_int64, c_size_t, c_void_p

import torch
from torch.nn import functional

from poptorch_like.runtime.devices.cudnn import api, plans
from tests.cuda.stubs.build import export
from tests.cuda.stubs.memory import tensor_at

_BAD_PARAM, _NOT_SUPPORTED = 2000, 3000
_WORKSPACE = 512
_KINDS = {number: kind for kind, number in api.DESCRIPTORS.items()}
_ATTRIBUTES = {number: (name, type_name) for name, (number, type_name) in api.ATTRIBUTES.items()}
_ENUM_PREFIXES = {
    "DATA_TYPE": "DATA_",
    "POINTWISE_MODE": "POINTWISE_",
    "REDUCTION_OPERATOR_TYPE": "REDUCE_TENSOR_",
}
_LISTS = {"DIMENSIONS", "STRIDES", "OPS", "UNIQUE_IDS", "DATA_POINTERS", "DILATIONS"}
_LISTS |= {"FILTER_STRIDES", "PRE_PADDINGS", "POST_PADDINGS"}
_DTYPES = {
    **{"FLOAT": torch.float32, "HALF": torch.float16, "BFLOAT16": torch.bfloat16},
    **{"INT32": torch.int32, "INT64": torch.int64, "BOOLEAN": torch.bool},
}
_POINTWISE = {
    **{"ADD": torch.add, "SUB": torch.sub, "MUL": torch.mul, "DIV": torch.div, "CMP_GE": torch.ge},
    **{"CMP_LT": torch.lt, "LOGICAL_AND": torch.logical_and},
    **{"EXP": torch.exp, "LOG": torch.log, "IDENTITY": torch.clone},
    "BINARY_SELECT": lambda x, b, t: x.where(t.bool(), b),
}
_RESULTS = {
    "OPERATION_CONVOLUTION_FORWARD": "Y",
    "OPERATION_CONVOLUTION_BACKWARD_DATA": "DX",
    "OPERATION_CONVOLUTION_BACKWARD_FILTER": "DW",
    "OPERATION_MATMUL": "CDESC",
}


class _Descriptor(dict):
    def __init__(self, kind):
        self.kind, self.is_finalized = kind, False


class Cudnn:
    """The library. A test may set `version`, or `refuses` to a predicate of the operations."""

    def __init__(self, stubs):
        self._stubs, self._addresses = stubs, itertools.count(1 << 40, 8)
        self._descriptors, self._streams = {}, {}
        self.reset()
        pointer, attribute = c_void_p, (c_void_p, c_int, c_int, c_int64)
        functions = {
            "cudnnCreate": (self._create_handle, pointer),
            "cudnnSetStream": (self._streams.__setitem__, pointer, pointer),
            "cudnnGetLastErrorString": (lambda *_: 0, pointer, c_size_t),
            "cudnnBackendCreateDescriptor": (self._create, c_int, pointer),
            "cudnnBackendDestroyDescriptor": (self._descriptors.__delitem__, pointer),
            "cudnnBackendSetAttribute": (self._set, *attribute, pointer),
            "cudnnBackendGetAttribute": (self._get, *attribute, pointer, pointer),
            "cudnnBackendFinalize": (self._finalize, pointer),
            "cudnnBackendExecute": (self._execute, pointer, pointer, pointer),
        }
        callbacks = {
            name: CFUNCTYPE(c_int, *parameters)(stubs.reporting(function))
            for name, (function, *parameters) in functions.items()
        }
        callbacks["cudnnGetVersion"] = CFUNCTYPE(c_size_t)(lambda: self.version)
        # Under cuDNN's own soname ONNX Runtime would open it too.
        library = api.declared(export("libcudnn-stub.so", callbacks))
        api.library = lambda: library

    def reset(self):
        plans.on.cache_clear()
        self.version, self.refuses = 92000, lambda operations: False
        self.engines_run = []
        """The numerical notes of the engine of each call that was queued."""

    def live_plans(self):
        return sum(each.kind == "EXECUTION_PLAN" for each in [*self._descriptors.values()])

    def _create_handle(self, out):
        c_void_p.from_address(out).value = next(self._addresses)

    def _create(self, kind, out):
        address = c_void_p.from_address(out).value = next(self._addresses)
        self._descriptors[address] = _Descriptor(_KINDS[kind])

    def _attribute(self, address, number, type_number, count, array):
        descriptor, (name, type_name) = self._descriptors[address], _ATTRIBUTES[number]
        prefix = descriptor.kind.replace("BACKWARD", "BWD") + "_"
        assert name.startswith(prefix) and type_number == api.TYPES[type_name][0], name
        items = (api.TYPES[type_name][1] * count).from_address(array)
        return descriptor, name.removeprefix(prefix), type_name, items

    def _set(self, *arguments):
        descriptor, name, type_name, items = self._attribute(*arguments)
        assert not descriptor.is_finalized
        values = list(items)
        if type_name == "BACKEND_DESCRIPTOR":
            values = [self._descriptors[address] for address in values]
            assert all(each.is_finalized for each in values), name
        elif prefix := _ENUM_PREFIXES.get(type_name):
            names = {
                n: k.removeprefix(prefix) for k, n in api.ENUMS.items() if k.startswith(prefix)
            }
            values = [names[number] for number in values]
        descriptor[name] = values if name in _LISTS else values[0]

    def _get(self, address, number, type_number, count, count_out, array):
        descriptor, name, type_name, items = self._attribute(
            address, number, type_number, count, array
        )
        assert descriptor.is_finalized
        values = self._configurations(descriptor) if name == "RESULTS" else descriptor[name]
        c_int64.from_address(count_out).value = min(len(values), count)
        for i, value in enumerate(values[:count]):
            if type_name == "BACKEND_DESCRIPTOR":
                self._descriptors[items[i]].update(value)
                self._descriptors[items[i]].is_finalized = True
            else:
                items[i] = value

    def _configurations(self, heuristic):
        """The quickest engine of a convolution is also the least exact, as in the real library."""
        operations = heuristic["OPERATION_GRAPH"]["OPS"]
        if self.refuses(operations):
            return []
        if "CONV_DESC" in operations[0]:
            engines = [["TENSOR_CORE", "NONDETERMINISTIC"], ["TENSOR_CORE"], []]
        else:
            engines = [["TENSOR_CORE"]]
        numbers = [[api.ENUMS[f"NUMERICAL_NOTE_{note}"] for note in notes] for notes in engines]
        return [
            {
                "ENGINE": [{"NUMERICAL_NOTE": each, "BEHAVIOR_NOTE": []}],
                "notes": set(notes),
                "operations": operations,
            }
            for notes, each in zip(engines, numbers, strict=True)
        ]

    def _finalize(self, address):
        descriptor = self._descriptors[address]
        descriptor.is_finalized = True
        if descriptor.kind == "EXECUTION_PLAN":
            descriptor["WORKSPACE_SIZE"] = [_WORKSPACE]
        elif "CONV_DESC" in descriptor and not _has_matching_shapes(descriptor):
            return _BAD_PARAM
        elif descriptor.kind == "OPERATION_MATMUL":
            matrices = (descriptor[port] for port in ("ADESC", "BDESC", "CDESC"))
            if not all(x.get("IS_VIRTUAL") or _suits_tensor_cores(x) for x in matrices):
                return _NOT_SUPPORTED
        return 0

    def _execute(self, handle, plan, pack):
        config, pack = self._descriptors[plan]["ENGINE_CONFIG"], self._descriptors[pack]
        addresses = dict(zip(pack["UNIQUE_IDS"], pack["DATA_POINTERS"], strict=True))
        operations, memory = config["operations"], {}
        for x in (x for operation in operations for x in _tensors(operation)):
            if not x.get("IS_VIRTUAL"):
                address, is_scalar = addresses[x["UNIQUE_ID"]], x.get("IS_BY_VALUE")
                assert is_scalar or address % x["BYTE_ALIGNMENT"] == 0, "a tensor is misaligned"
                view = tensor_at(address, _DTYPES[x["DATA_TYPE"]], x["DIMENSIONS"], x["STRIDES"])
                memory[x["UNIQUE_ID"]] = view.clone() if is_scalar else view
        assert memory.keys() == addresses.keys(), "the variant pack has a tensor too many"
        assert pack["WORKSPACE"] % 16 == 0
        workspace = tensor_at(pack["WORKSPACE"], torch.uint8, (_WORKSPACE,))
        self.engines_run.append(config["notes"])

        def run():
            assert plan in self._descriptors, "a plan was destroyed before its kernels ran"
            _run(operations, memory, workspace)

        return self._stubs.submit(self._streams[handle], run)


def _tensors(operation):
    return [x for x in operation.values() if getattr(x, "kind", None) == "TENSOR"]


def _suits_tensor_cores(x):
    *others, rows, columns = x["STRIDES"]
    is_aligned = all(stride % 8 == 0 for stride in (*others, max(rows, columns)))
    features = x["DIMENSIONS"][3 if columns == 1 else 2]
    return min(rows, columns) == 1 and is_aligned and features % 8 == 0 and features <= 256


def _convolution_shapes(operation):
    return [(operation.get(port) or operation[f"D{port}"])["DIMENSIONS"] for port in "XWY"]


def _has_matching_shapes(operation):
    how, (x, w, y) = operation["CONV_DESC"], _convolution_shapes(operation)
    geometry = (how[name] for name in ("PRE_PADDINGS", "DILATIONS", "FILTER_STRIDES"))
    axes = zip(x[2:], w[2:], *geometry, strict=True)
    counts = [(size + 2 * pad - (k - 1) * d - 1) // s + 1 for size, k, pad, d, s in axes]
    return how["SPATIAL_DIMS"] in (2, 3) and x[1] % w[1] == 0 and y == [x[0], w[0], *counts]


def _run(operations, memory, workspace):
    values = dict(memory)
    with torch.autocast("cpu", enabled=False):
        for operation in operations:
            workspace.fill_(255)
            port = _RESULTS.get(operation.kind, "YDESC")
            out = operation[port]
            operands = {
                name: values[x["UNIQUE_ID"]]
                for name, x in operation.items()
                if getattr(x, "kind", None) == "TENSOR" and name != port
            }
            result = _computed(operation, operands, out["DIMENSIONS"])
            assert list(result.shape) == out["DIMENSIONS"], operation.kind
            if out.get("IS_VIRTUAL"):
                values[out["UNIQUE_ID"]] = result.to(_DTYPES[out["DATA_TYPE"]])
            else:
                values[out["UNIQUE_ID"]].copy_(result)


def draw(shape, seed):
    return torch.rand(shape, generator=torch.Generator().manual_seed(seed))


def _computed(operation, operands, shape):
    if operation.kind == "OPERATION_RNG":
        seed = hash((operands["SEED"].item(), operands["OFFSET_DESC"].item()))
        return draw(shape, seed) < operation["DESC"]["BERNOULLI_DIST_PROBABILITY"]
    operands = {name: x.float() for name, x in operands.items()}
    x = operands.get("XDESC")
    match operation.kind.removeprefix("OPERATION_"):
        case "POINTWISE" if (how := operation["PW_DESCRIPTOR"])["MODE"] == "GEN_INDEX":
            indices = torch.arange(shape[how["AXIS"]])
            return indices.view(-1, *[1] * (3 - how["AXIS"])).expand(shape)
        case "POINTWISE":
            ports = (operands[name] for name in ("XDESC", "BDESC", "TDESC") if name in operands)
            return _POINTWISE[operation["PW_DESCRIPTOR"]["MODE"]](*ports)
        case "REDUCTION":
            reduce = {"ADD": torch.sum, "MAX": torch.amax}[operation["DESC"]["OPERATOR"]]
            return reduce(x.reshape(*shape[:2], -1, *shape[2:], x.shape[3] // shape[3]), (2, 5))
        case "MATMUL":
            a, b = operands["ADESC"], operands["BDESC"]
            for size, full in zip("MKN", (*a.shape[2:], b.shape[3]), strict=True):
                assert (
                    operands.get(f"GEMM_{size}_OVERRIDE_DESC", torch.tensor(full)) == full
                ).all()
            return a @ b.repeat_interleave(a.shape[1] // b.shape[1], 1)
        case "RESHAPE":
            source, strides = operation["XDESC"]["STRIDES"], operation["YDESC"]["STRIDES"]
            return torch.empty_strided(x.shape, source).copy_(x).as_strided(shape, strides)
    return _convolution(operation, operands)


def _convolution(operation, operands):
    how, shapes = operation["CONV_DESC"], _convolution_shapes(operation)
    assert how["PRE_PADDINGS"] == how["POST_PADDINGS"]
    assert (how["CONV_MODE"], operation["ALPHA"], operation["BETA"]) == (1, 1, 0)
    settings = (how["FILTER_STRIDES"], how["PRE_PADDINGS"], how["DILATIONS"])
    settings, rank = (*settings, shapes[0][1] // shapes[1][1]), how["SPATIAL_DIMS"]
    x, w, dy = (operands.get(name) for name in ("X", "W", "DY"))
    if dy is None:
        return getattr(functional, f"conv{rank}d")(x, w, None, *settings)
    if x is None:
        return getattr(torch.nn.grad, f"conv{rank}d_input")(shapes[0], w, dy, *settings)
    return getattr(torch.nn.grad, f"conv{rank}d_weight")(x, shapes[1], dy, *settings)
