"""`torch.distributed`. Processes are slow to start, so each launch runs many checks."""

import pytest

from tests.distributed import model_checks, operator_checks
from tests.distributed.ranks import checks_in, launch


@pytest.mark.parametrize("count", [2, 3, 4])
def test_operators_and_models(count, tmp_path):
    launch(count, checks_in(operator_checks, model_checks), tmp_path)


def test_dtensors_in_a_compiled_graph(tmp_path):
    launch(2, [operator_checks.compiled_calls_agree], tmp_path)
