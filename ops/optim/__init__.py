"""The parts of an optimizer step as pure functions: update rules, clipping and loss scaling."""
