"""What each operation means: lowering rules, decompositions, marks and update rules."""
