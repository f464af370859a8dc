"""The user's ONNX Runtime custom-op libraries. Every session loads them."""

LIBRARIES: list[str] = []
