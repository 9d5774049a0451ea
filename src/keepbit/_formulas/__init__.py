"""What the operators' formulas share: the array operations, visibility, and the mask stream."""
