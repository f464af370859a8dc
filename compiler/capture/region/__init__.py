"""Captures a region: a graph that Dynamo hands to the backend of `torch.compile`."""
