"""Checks that contenders compute the same thing before they are timed."""

import torch


def check_agreement(name: str, actual: torch.Tensor, expected: torch.Tensor, tolerance: float = 1e-5) -> None:
    """Allows an error of `tolerance` times the largest finite expected value; infinities must match."""
    expected = expected.detach().double()
    largest = expected.nan_to_num(0, 0, 0).abs().max().item()
    torch.testing.assert_close(
        actual.detach().double(),
        expected,
        rtol=0,
        atol=tolerance * largest,
        msg=lambda details: f"{name} disagrees: {details}",
    )
