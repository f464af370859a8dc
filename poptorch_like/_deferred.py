"""The package's names that need the compiler or onnx. They load on first use."""

from poptorch_like.compat.private import _poplar_executor
from poptorch_like.executor.executor import PoplarExecutor, inferenceModel, trainingModel
from poptorch_like.executor.hooks import registerPostCompileHook, registerPreCompileHook
from poptorch_like.executor.model import module_repr
from poptorch_like.files.loading import load
from poptorch_like.operations import *
from poptorch_like.ops.extension import register_decomposition, register_lowering
from poptorch_like.parallel import *
