"""PopTorch's questions about the hardware."""


def ipuHardwareIsAvailable(num_ipus: int = 1) -> bool:
    """Always True: any number of IPUs is mapped onto the devices there are."""
    return True


def ipuHardwareVersion() -> int:
    """The IPU generation whose behaviour is followed."""
    return 2
