"""Saved executables and exported steps: writing them, checking them and opening them."""
