"""Opens a saved executable together with its model."""

from collections.abc import Callable

from poptorch_like.executor import PoplarExecutor, exchange
from poptorch_like.executor.saving import SavedFile
from poptorch_like.options import Options
from poptorch_like.options.enums import ConnectionType

__all__ = ["load"]


def load(
    filename: exchange.PathLike, edit_opts_fn: Callable[[Options], object] | None = None
) -> PoplarExecutor:
    """The executor that `save` or `compileAndExport` wrote, compiled and with its state.

    The model is unpickled, so load only files that you trust. `edit_opts_fn(options)` may change
    run-time options, such as the devices.
    """
    saved = SavedFile(filename)
    tensors = saved.state()
    model, optimizer, options = saved.unpickle(tensors)
    if options.connection_type == ConnectionType.Never:
        options.connectionType(ConnectionType.Always)
    if edit_opts_fn is not None:
        edit_opts_fn(options)
    for path, module in model.named_modules():
        module.training = saved.modes[path] == "train"
    executor = PoplarExecutor(model, options, saved.training, optimizer=optimizer)
    executor._adopt(saved)
    # The weights and moments came with the pickle, but what the executor owns did not.
    rest = {k: v for k, v in tensors.items() if not k.startswith(("weight/", "optimizer/"))}
    exchange.assign(rest, executor._state, executor._state.survey())
    return executor
