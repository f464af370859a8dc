"""The passes that hand convolutions and attention to cuDNN."""
