"""Mixed precision: which dtype each torch call computes in, eagerly and in a trace."""
