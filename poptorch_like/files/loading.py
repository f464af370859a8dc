"""Opens a saved executable together with its model."""

from collections.abc import Callable

from poptorch_like.compiler import names
from poptorch_like.executor.executor import PoplarExecutor
from poptorch_like.files import compatibility, export
from poptorch_like.files.saving import SavedFile
from poptorch_like.options import Options
from poptorch_like.options.enums import ConnectionType
from poptorch_like.options.errors import Error


def load(
    filename: export.PathLike,
    edit_opts_fn: Callable[[Options], object] | None = None,
    *,
    trusted: bool = False,
) -> PoplarExecutor:
    """The executor that `save` or `compileAndExport` wrote, compiled and with its state.

    `edit_opts_fn(options)` may change run-time options, such as the devices. Only modules,
    optimizers, tensors and plain data are rebuilt, unless the file is `trusted` to run any code.
    """
    saved = SavedFile(filename)
    tensors = saved.state()
    model, optimizer, options = saved.unpickle(tensors, trusted=trusted)
    if options.connection_type == ConnectionType.Never:
        options.connectionType(ConnectionType.Always)
    if edit_opts_fn is not None:
        _edit(options, edit_opts_fn, saved.training)
    with saved.reading():
        for path, module in model.named_modules():
            module.training = saved.modes[path] == "train"
        executor = PoplarExecutor(model, options, saved.training, optimizer=optimizer)
        # What the executor itself owns did not come with the pickle.
        if (link := executor._state.optimizer) and saved.clipping:
            link.clip_with(saved.clipping, tensors[names.CLIP_THRESHOLD].item())
        if link and names.SMOOTHING in tensors:
            link.average_weights(tensors[names.SMOOTHING].item())
    executor._adopt(saved)
    with saved.reading():
        snapshot = executor._state.snapshot()
        export.assign(tensors, executor._state, snapshot)
    saved.is_update_replaced = snapshot.plan.own_step
    return executor


def _edit(options: Options, edit: Callable[[Options], object], training: bool) -> None:
    before = compatibility.chosen_options(options._resolved(training)._settings(training))
    edit(options)
    after = compatibility.chosen_options(options._resolved(training)._settings(training))
    if changed := [name for name in before | after if before.get(name) != after.get(name)]:
        raise Error(
            f"edit_opts_fn changed {', '.join(changed)}, which the saved executable has built in.",
            fix="Load it unedited, and wrap its model again with the new options.",
        )
