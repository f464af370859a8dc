"""Runs an `Executable`: devices, sessions, bound state and the schedule loop."""
