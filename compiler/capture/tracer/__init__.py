"""The tracer, which records the ATen calls of a run on fake tensors as a torch.fx graph."""
