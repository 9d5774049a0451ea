"""What the operators' formulas share: the array operations, and visibility."""
