"""From a model to an `Executable`: capture, lowering, the step's programs, and tuning."""
