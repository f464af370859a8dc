"""State files: tensors in the safetensors format, with a checksum in their metadata."""

import hashlib
import stat
from collections.abc import Mapping
from pathlib import Path

import safetensors.torch
import torch
from torch import Tensor

from poptorch_like.compiler.records import FormatError
from poptorch_like.ops.registry import as_reals

STATE_FILE = "state.safetensors"
_CHECKSUM = "poptorch_like.sha256"


def serialized(tensors: Mapping[str, Tensor], *, with_checksum: bool = False) -> bytes:
    """Complex tensors become pairs of reals. Tensors that share memory have to be copied."""
    own, seen = {}, set()
    for name, tensor in tensors.items():
        tensor = as_reals(tensor.detach()).cpu().contiguous()
        address = tensor.untyped_storage().data_ptr()
        own[name] = tensor.clone() if address in seen else tensor
        seen.add(address)
    return safetensors.torch.save(own, {_CHECKSUM: _checksum(own)} if with_checksum else None)


def read(path: Path) -> dict[str, Tensor]:
    """The file's tensors. One that another program wrote has no checksum, and needs none."""
    if not stat.S_ISREG(path.stat().st_mode):
        raise FormatError("it is not a regular file")
    # This maps the file, so another model's tensors are refused without being read.
    with safetensors.safe_open(path, "pt") as file:
        tensors = {name: file.get_tensor(name) for name in file.offset_keys()}
        expected = (file.metadata() or {}).get(_CHECKSUM)
    if expected is not None and expected != _checksum(tensors):
        raise FormatError(
            "its tensors do not match its checksum, so it is damaged. If you changed them on "
            "purpose, save them without the old file's metadata"
        )
    return tensors


def _checksum(tensors: Mapping[str, Tensor]) -> str:
    total = hashlib.sha256()
    for name, tensor in sorted(tensors.items()):
        total.update(f"{name} {tensor.dtype} {list(tensor.shape)}\n".encode())
        total.update(tensor.flatten().view(torch.uint8).numpy().data)
    return total.hexdigest()
