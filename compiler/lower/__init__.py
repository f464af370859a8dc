"""Lowers a captured graph and an optimizer to an `Executable` in standard ONNX operators."""
