"""Masked softmax and its log form, along any axis.

Forward makes three sweeps over each row, which stays in scratch between them:

1. find the maximum   logits = x * scale + bias, or -inf where hidden    row_max = max(logits)
2. exponentiate       weights = exp((logits - row_max) / temperature)    row_sum = sum(weights)
3. normalize          out = weights / row_sum

`across` has the sweeps at their plainest, `along` has them for lanes that run along a row, and `rows` has
their formulas. `forward` feeds them, and `backward` stands alone. `plan` defines row, tile, segment, line and
stage. A sweep is one loop over a row, and a pass visits every segment. `when`, `if_else` and `count_up` are a
kernel's `if`, `if/else` and `range`.
"""
