"""Step 2, without torch: train from the export. Needs onnxruntime, numpy and safetensors."""

import json
import sys
from pathlib import Path

import numpy as np
import onnxruntime
from safetensors.numpy import load_file, save_file

EPOCHS = 3


def main(folder: Path) -> None:
    manifest = json.loads((folder / "manifest.json").read_text())
    session = onnxruntime.InferenceSession(folder / "step.onnx", providers=["CPUExecutionProvider"])
    state = load_file(folder / "state.safetensors")
    changing = {name: output for name, output in manifest["state"].items() if output}
    data = np.load(folder / "data.npz")

    for epoch in range(EPOCHS):
        losses = []
        for batch in zip(data["images"], data["labels"], strict=True):
            feed = state | dict(zip(manifest["inputs"], batch, strict=True))
            loss, *updated = session.run([*manifest["outputs"], *changing.values()], feed)
            state.update(zip(changing, updated, strict=True))
            if fault := state.get("fault"):
                sys.exit(manifest["faults"][fault - 1])
            losses.append(loss)
        print(f"Epoch {epoch + 1}: loss {np.mean(losses):.4f}")
    save_file(state, folder / "trained.safetensors")


if __name__ == "__main__":
    main(Path(sys.argv[1] if len(sys.argv) > 1 else "digits_step"))
