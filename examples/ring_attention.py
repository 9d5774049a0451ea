"""Ring attention with dropout: each rank holds one part of a long sequence, and gets one process's results.

    torchrun --nproc-per-node 2 --master-addr 127.0.0.1 examples/ring_attention.py

The keys and values go round the ring. `shard=` tells each call where its piece of the scores lies, so it
gets its piece of the whole's causal mask and dropout mask. `lse` then says how to weight the pieces. No rank
ever keeps more than its own part and the one that is passing.
"""

import torch
import torch.distributed as dist

import keepbit.torch as kb

DROPOUT = 0.1


def pass_on(*tensors):
    """Send to the next rank, and receive from the one before."""
    rank, ranks = dist.get_rank(), dist.get_world_size()
    if ranks == 1:
        return tensors
    received = [torch.empty(tensor.shape, dtype=tensor.dtype) for tensor in tensors]
    sends = [dist.isend(tensor.contiguous(), (rank + 1) % ranks) for tensor in tensors]
    for tensor in received:
        dist.recv(tensor, (rank - 1) % ranks)
    for send in sends:
        send.wait()
    return received


def piece(q, k, v, seed, step):
    """This rank's queries against the keys that have come `step` places round the ring."""
    rank, ranks, (batch, heads, length, _) = dist.get_rank(), dist.get_world_size(), q.shape
    whole = (batch, heads, ranks * length, ranks * length)
    shard = kb.Shard(whole, (0, 0, rank * length, (rank - step) % ranks * length))
    return kb.attention(q, k, v, causal=True, dropout_p=DROPOUT, seed=seed, shard=shard, return_lse=True)


class RingAttention(torch.autograd.Function):
    """Every rank's part has one length, and every rank gives the same seed."""

    @staticmethod
    def forward(ctx, q, k, v, seed):
        (out, lse), passing = piece(q, k, v, seed, 0), (k, v)
        for step in range(1, dist.get_world_size()):
            passing = pass_on(*passing)
            new_out, new_lse = piece(q, *passing, seed, step)
            old_share, new_share = kb.masked_softmax(torch.stack([lse, new_lse]), axis=0)[..., None]
            out, lse = old_share * out + new_share * new_out, torch.logaddexp(lse, new_lse)
        ctx.save_for_backward(q, k, v, out, lse)
        ctx.seed = seed
        return out

    @staticmethod
    def backward(ctx, dy):
        """The keys and values go round again, and their gradients with them."""
        q, k, v, out, lse = (tensor.detach() for tensor in ctx.saved_tensors)
        gradients = [torch.zeros_like(tensor) for tensor in (q, k, v)]
        for step in range(dist.get_world_size()):
            inputs = [tensor.requires_grad_() for tensor in (q, k, v)]
            with torch.enable_grad():
                own_out, own_lse = piece(*inputs, ctx.seed, step)
                # How the whole's output moves with this piece's.
                change = (own_lse - lse).exp()[..., None] * (own_out - out)
            found = torch.autograd.grad(change, inputs, dy)
            dq, dk, dv = (total + each for total, each in zip(gradients, found, strict=True))
            k, v, dk, dv = pass_on(k.detach(), v.detach(), dk, dv)
            gradients = [dq, dk, dv]
        return *gradients, None


def largest_errors(length):
    """Of this rank's output and gradients, beside its part of one process's."""
    rank, ranks = dist.get_rank(), dist.get_world_size()
    q, k, v, dy = torch.randn(4, 1, 4, ranks * length, 32, generator=torch.Generator().manual_seed(0))
    inputs = [tensor.requires_grad_() for tensor in (q, k, v)]
    whole = kb.attention(*inputs, causal=True, dropout_p=DROPOUT, seed=7)
    expected = [whole, *torch.autograd.grad(whole, inputs, dy)]

    def own(tensor):
        return tensor.detach().chunk(ranks, dim=2)[rank]

    parts = [own(tensor).requires_grad_() for tensor in inputs]
    out = RingAttention.apply(*parts, 7)
    results = [out, *torch.autograd.grad(out, parts, own(dy))]
    return [
        (result - own(wanted)).abs().max().item() for result, wanted in zip(results, expected, strict=True)
    ]


def main():
    dist.init_process_group("gloo")
    errors = zip(("out", "dq", "dk", "dv"), largest_errors(2048), strict=True)
    print(
        f"rank {dist.get_rank()}, largest errors:", ", ".join(f"{name} {error:.1e}" for name, error in errors)
    )
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
