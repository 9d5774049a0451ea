"""Learns tic-tac-toe by policy gradient, against an opponent that plays at random.

A taken square is an illegal move, so it is hidden. In a game that has ended, every square is hidden: that row
samples -1, whose log-probability and entropy are 0, so the batch needs no other bookkeeping.
"""

import argparse

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from keepbit.torch import MaskedCategorical, masked_sample

SQUARES = torch.arange(9).view(3, 3)
LINES = torch.cat([SQUARES, SQUARES.T, SQUARES.diag()[None], SQUARES.flip(1).diag()[None]])


def winner(boards: Tensor) -> Tensor:
    """1 for the policy, -1 for its opponent, and 0 for neither."""
    sums = boards[:, LINES].sum(-1)
    return (sums == 3).any(-1).float() - (sums == -3).any(-1).float()


def legal_moves(boards: Tensor) -> Tensor:
    return (boards == 0) & (winner(boards) == 0)[:, None]


def after(boards: Tensor, moves: Tensor, player: int) -> Tensor:
    return boards + player * (moves[:, None] == SQUARES.flatten())


def play(policy: nn.Module, games: int) -> tuple[Tensor, Tensor, Tensor]:
    """Each game's winner, and its sums of the policy's log-probabilities and entropies."""
    boards, log_prob, entropy = torch.zeros(games, 9), torch.zeros(games), torch.zeros(games)
    for _ in range(5):
        choice = MaskedCategorical(
            policy(F.one_hot(boards.long() + 1, 3).flatten(1).float()), legal_moves(boards)
        )
        moves = choice.sample()
        log_prob, entropy = log_prob + choice.log_prob(moves), entropy + choice.entropy()
        boards = after(boards, moves, 1)
        boards = after(boards, masked_sample(torch.zeros(games, 9), legal_moves(boards)), -1)
    return winner(boards), log_prob, entropy


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=500)
    steps = parser.parse_args().steps
    torch.manual_seed(0)
    policy = nn.Sequential(nn.Linear(27, 128), nn.ReLU(), nn.Linear(128, 9))
    optimizer = torch.optim.Adam(policy.parameters(), lr=0.01)
    for step in range(steps + 1):
        rewards, log_prob, entropy = play(policy, 1024)
        if step % 100 == 0:
            won, lost = (rewards > 0).float().mean(), (rewards < 0).float().mean()
            print(f"step {step:4}: won {won:6.1%}, lost {lost:6.1%}")
        loss = -((rewards - rewards.mean()) * log_prob + 0.01 * entropy).mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()


if __name__ == "__main__":
    main()
