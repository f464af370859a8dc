from tests.cuda.conftest import gpu, stubs

__all__ = ["gpu", "stubs"]
