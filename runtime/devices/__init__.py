"""The devices that programs run on, and the transfer of inputs and results."""
