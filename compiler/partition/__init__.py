"""Splits a step into programs for its stages, and orders their runs on the devices."""
