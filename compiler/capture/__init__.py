"""Runs a model once on tensors without data, and records what it does as a torch.fx graph."""
