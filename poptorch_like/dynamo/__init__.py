"""The backend of `torch.compile`: regions as programs inside torch's autograd."""
