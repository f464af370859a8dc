"""The operations that PopTorch adds to torch, such as blocks, loss marks and custom ops."""
