"""The mask function against transformers' own `eager_mask`."""

import copy

import pytest
import torch
from transformers import masking_utils as hf

from keepbit import BitMask
from keepbit.transformers._attention import attention_forward
from keepbit.transformers._mask_builder import build_mask
from tests.transformers_backend.zoo import padded

POSITIONS = torch.tensor([[0, 1, 2, 3, 4, 5, 0, 0, 1], [4, 5, 6, 7, 8, 9, 2, 3, 4]])
DOCUMENTS = hf.packed_sequence_mask_function(hf.find_packed_sequence_indices(POSITIONS))
IMAGES = torch.tensor([[-1, 0, 0, 0, -1, 1, 1, -1, -1], [0, 0, -1, -1, -1, -1, 1, 1, 1]])
CAUSAL = hf.causal_mask_function
RANGES = {
    "causal": CAUSAL,
    "bidirectional": hf.bidirectional_mask_function,
    "window": hf.sliding_window_causal_mask_function(3),
    "window both ways": hf.sliding_window_bidirectional_mask_function(2),
    "chunks": hf.chunked_causal_mask_function(4, torch.tensor([0, 2])),
    "images": hf.or_masks(CAUSAL, hf.blockwise_overlay(IMAGES)),
    "a prefix": hf.or_masks(CAUSAL, lambda b, h, q, k: k < 4),
}
SCATTERED = {
    "first keys and a window": hf.or_masks(RANGES["window"], lambda b, h, q, k: k < 1),
    "every other key": hf.and_masks(CAUSAL, lambda b, h, q, k: (q + k + b) % 2 == 0),
    "ids that come back": hf.and_masks(
        hf.remap_positions_for_packed_sequence(CAUSAL, torch.arange(9).expand(2, 9)),
        hf.packed_sequence_mask_function(IMAGES),
    ),
    "positions that restart inside a document": hf.and_masks(
        hf.remap_positions_for_packed_sequence(CAUSAL, POSITIONS),
        hf.packed_sequence_mask_function(torch.zeros_like(POSITIONS)),
    ),
}
WHOLE = {"batch_size": 2, "q_length": 9, "kv_length": 9}
GRIDS = [
    WHOLE,
    WHOLE | {"q_length": 2, "q_offset": torch.tensor(3)},  # a static cache
    WHOLE | {"q_length": 3, "kv_length": 5, "q_offset": 6, "kv_offset": 4},  # a sliding one
]
PADDINGS = [None, ("..xxxxxxx", "xxxxxx..."), ("x.xx..xxx", "........."), (".xxxx", "xxxxx")]


def check(**arguments):
    for rows in PADDINGS:
        arguments["attention_mask"] = rows and padded(*rows)["attention_mask"].bool()
        assert torch.equal(build_mask(**arguments).dense(), hf.eager_mask(**arguments)), rows


@pytest.mark.parametrize("name", RANGES | SCATTERED)
def test_it_shows_what_eager_shows(name):
    function = (RANGES | SCATTERED)[name]
    for grid in GRIDS:
        check(mask_function=function, **grid)
    holes = build_mask(mask_function=function, use_vmap=True, **WHOLE).holes
    assert isinstance(holes, BitMask) if name in SCATTERED else holes is None


@pytest.mark.parametrize("name", RANGES)
def test_in_packed_documents(name):
    remapped = hf.remap_positions_for_packed_sequence(RANGES[name], POSITIONS % 9)
    check(mask_function=hf.and_masks(remapped, DOCUMENTS), **WHOLE)
    if name != "images":  # which has no position 9
        remapped = hf.remap_positions_for_packed_sequence(RANGES[name], POSITIONS)
        check(mask_function=hf.and_masks(remapped, DOCUMENTS), **WHOLE)


@pytest.mark.parametrize(
    "use",
    [
        lambda mask: mask[:, :, -2:, :5],
        lambda mask: torch.ones(9) + mask,
        lambda mask: 1.0 - mask / 2,
        lambda mask: mask == 0,
        lambda mask: mask.to(torch.bool),
        lambda mask: mask.expand(-1, 3, -1, -1),
        lambda mask: torch.cat([mask, mask], dim=-1),
        lambda mask: torch.ones(9).add(other=mask),
        lambda mask: copy.deepcopy(mask).clone(),
        lambda mask: torch.tensor([*mask.shape, mask.dim(), mask.size(2), len(mask)]),
    ],
)
def test_a_model_may_use_it_as_eagers_tensor(use):
    assert torch.equal(use(build_mask(**WHOLE)), use(hf.eager_mask(**WHOLE)))


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_an_edit_reaches_attention(mode):
    q = torch.randn(2, 1, 9, 4)
    with mode():
        results = []
        for mask in (build_mask(**WHOLE), hf.eager_mask(**WHOLE).clone()):
            mask[:, :, :3].fill_(0.0)
            results.append(attention_forward(torch.nn.Module(), q, q, q, mask)[0])
    assert torch.equal(*results)


def test_it_stays_compact_when_it_moves():
    mask = build_mask(mask_function=SCATTERED["every other key"], **WHOLE)
    assert mask.to("cpu", non_blocking=True) is mask
    moved = mask.to("meta")
    assert moved.holes.bits.is_meta and moved.seen.start.is_meta and moved.seen.end.is_meta


@pytest.mark.parametrize(("q_offset", "visible"), [(4, 5), (2, 3)])
def test_one_query_sees_every_key_only_if_it_is_the_last(q_offset, visible):
    mask = build_mask(1, 1, 5, q_offset=q_offset, attention_mask=torch.ones(1, 5))
    assert (mask.dense() == 0).sum() == visible and mask.hides_nothing == (visible == 5)
