"""Which of a test's many cases a run takes."""

import math
import random
from collections import Counter, defaultdict


def by_test(items):
    cases_of = defaultdict(list)
    for item in items:
        cases_of[item.nodeid.partition("[")[0]].append(item)
    return cases_of


def beyond_each_value_once(cases):
    """The cases that are left over once every value of every parameter has had one."""
    left = {case: [(name, id(value)) for name, value in case.callspec.params.items()] for case in cases}
    uses = Counter()

    def worth(case):
        return sum(not uses[value] for value in left[case]), -sum(uses[value] for value in left[case])

    while left and worth(best := max(left, key=worth))[0]:
        uses.update(left.pop(best))
    return list(left)


def beyond_a_sample(cases, share, seed):
    """The cases that are left over once that share has been drawn, and at least one."""
    return random.Random(seed).sample(cases, len(cases) - math.ceil(share * len(cases)))
