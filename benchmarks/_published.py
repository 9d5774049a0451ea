"""What the docs show of each suite: the figures that help a user to choose, with times as speed-ups."""

from dataclasses import replace

from .harness import Report
from .harness.excerpts import Excerpt, inverse, quotient
from .harness.page import PAGE, README, describe_processor, write_section

TRAINING = {
    "speed-up": quotient("time: stock", "time: keepbit"),
    "speed-up over dropout off": inverse("time: keepbit"),
    "memory": quotient("held: keepbit", "held: stock"),
    "memory against dropout off": "held: keepbit",
}
PEERS = {"keepbit": "keepbit", "over PyTorch": "PyTorch / keepbit", "over compiled": "compiled / keepbit"}
ALL_PEERS = PEERS | {"over JAX": "JAX / keepbit", "over ONNX Runtime": "ONNX Runtime / keepbit"}
HEADLINE = Excerpt("Training steps on uneven batches")

EXCERPTS = {
    "headline": [HEADLINE],
    "padding": [
        Excerpt(
            "Serving without padding",
            "Inference with `unpad=True`. The texts are padded to about 256 tokens, of which 38% are real, "
            "and the two base models are cut to 4 layers. `encode` already sorts its texts by length.",
            {"unpatched": "stock", "speed-up": inverse("time / stock")},
        )
    ],
    "models": [
        Excerpt(
            "A training step",
            "A training step with AdamW after `keepbit.torch.patch`, which skips no padding, on random "
            "inputs. It is compared with the unpatched model, and with that model's dropout turned off. A "
            "padded batch has rows from the full length down to half of it.",
            TRAINING,
            [
                "all-MiniLM-L6-v2, 4 x 512, padded",
                "all-MiniLM-L6-v2, 16 x 128, padded",
                "distilgpt2, 1 x 1024",
                "distilgpt2, 16 x 128",
                "t5-small, 2 x 384, and 96 to decode",
                "all-mpnet-base-v2, 2 x 256, padded",
                "a ReLU MLP of width 1,024, 2,048 rows",
                "a small GPT-Neo, 4 x 128",
            ],
        )
    ],
    "lora": [
        Excerpt(
            "A LoRA training step",
            "The same comparison for LoRA of rank 16 on all linear layers, at `lora_dropout=0.05`, on rows "
            "with no padding. bfloat16 is not timed, since most CPUs only emulate its products.",
            TRAINING,
            ["SmolLM2-135M, 1 x 256, float32", "SmolLM2-135M, 1 x 256, bfloat16"],
        )
    ],
    "language_models": [
        Excerpt(
            'A step with `attn_implementation="keepbit"`',
            'Forward plus backward with `attn_implementation="keepbit"`, with no head and no dropout. '
            "Both sides get the same row; grouping by length is compared in the first table. The small "
            "models have random weights and two layers of width 256, one of them with a sliding window.",
            {"compared with": "peer", "speed-up": "peer / keepbit", "memory": "/ the peer's"},
        )
    ],
    "graphs": [
        Excerpt(
            "A step of one layer",
            "Forward plus backward at p=0.6, on 50,000 nodes and 600,000 unsorted edges, with 128 input "
            "features and 4 heads of 32.",
            {
                "keepbit": "keepbit",
                "over PyG": "PyG / keepbit",
                "over compiled PyG": "compiled PyG / keepbit",
                "memory": "/ PyG's",
            },
        ),
        Excerpt(
            "Edge features and sparse matrices",
            columns={"keepbit": "keepbit", "over PyG": inverse("/ PyG"), "memory": "/ PyG's"},
            rows=[
                "GATv2Conv, 6 edge features",
                "GATv2Conv, molecules with 6 edge features",
                "TransformerConv, molecules with 6 edge features",
                "GATConv, a CSR matrix",
            ],
        ),
        Excerpt("A network after one patch", columns={"keepbit": "keepbit", "over PyG": inverse("/ PyG")}),
    ],
    "jax_models": [
        Excerpt(
            "An NNX transformer block",
            "A Flax NNX transformer block under `jit`, on 4 x 512 tokens, with width 768 and 12 heads. "
            "The stock block is Flax's own. Attention has a dropout mask for each head, except in the row "
            "with Flax's default of one mask.",
            {"forward plus backward": "forward plus backward", "XLA's temporaries": "XLA's temporaries"},
        )
    ],
    "sizes": [
        Excerpt(
            "Speed by size",
            "The speed-up over PyTorch, forward plus backward at p=0.1. Attention's elements are its scores. "
            "Arrays are square until rows reach 512, or 1,024 for `dropout_linear`, which gives 16 features.",
            rows=["256", "1,024", "4,096", "16,384", "262,144", "4,194,304"],
        )
    ],
    "dropout": [
        Excerpt(
            "Dropout forward",
            "Forward at p=0.1. keepbit and PyTorch also save their masks for backward.",
            ALL_PEERS,
            ["512", "64K", "4M"],
        )
    ],
    "softmax": [
        Excerpt(
            "Softmax forward",
            "Forward, under a `(B, 1, 1, K)` mask that leaves 80% visible. PyTorch runs `masked_fill` and "
            "`softmax`. ONNX Runtime runs a softmax with no mask.",
            ALL_PEERS | {"over ONNX Runtime": inverse("keepbit / ONNX Runtime")},
            ["(32, 12, 128, 128)", "(8, 6, 197, 197)", "(2, 12, 512, 512)", "(1, 4, 64, 64)"],
        )
    ],
    "attention": [
        Excerpt(
            "Attention speed",
            "Forward plus backward, with keepbit at `dropout_p=0.1`. PyTorch runs "
            "`scaled_dot_product_attention`, which uses its fused kernel only without dropout.",
            {
                "keepbit": "keepbit",
                "over PyTorch with dropout": "PyTorch at p=0.1 / keepbit",
                "over PyTorch without": inverse("keepbit / yardstick"),
            },
            ["(16, 12, 128, 64)", "(4, 12, 512, 64)", "(1, 12, 2048, 64), causal"],
        ),
        Excerpt(
            "Attention in bfloat16",
            "In bfloat16, with no dropout on either side. keepbit multiplies in float32, so this depends on "
            "the processor's bfloat16 instructions, which PyTorch can use.",
            {
                "keepbit": "keepbit",
                "over PyTorch": inverse("keepbit / PyTorch"),
                "over PyTorch, forward alone": inverse("forward alone"),
            },
            ["(4, 12, 512, 64)", "(2, 8, 512, 128)"],
        ),
    ],
    "attention_forward": [
        Excerpt(
            "Attention forward",
            "Forward alone and without dropout, as in inference. ONNX Runtime runs the fastest of its "
            "`Attention`, `MultiHeadAttention` and, on causal rows, `GroupQueryAttention`.",
            {
                "keepbit": "keepbit",
                "over PyTorch": "PyTorch / keepbit",
                "over ONNX Runtime": "ONNX Runtime / keepbit",
            },
            ["(16, 12, 128, 64)", "(4, 12, 512, 64)", "(4, 12, 512, 64), causal"],
        )
    ],
    "choice": [
        Excerpt(
            "Log-probability with entropy",
            "`masked_log_prob` with the entropy, forward plus backward, with half of the logits visible. "
            "PyTorch runs `masked_fill`, `log_softmax`, `gather` and a sum.",
            PEERS,
        )
    ],
    "recipes": [
        Excerpt("MaskablePPO", columns={"without keepbit": "stock", "speed-up": inverse("recipe / stock")}),
        Excerpt(
            "A Keras transformer block",
            columns={
                "without keepbit": "stock",
                "speed-up with the recipe": inverse("recipe / stock"),
                "with `keepbit.torch.patch` instead": inverse("`keepbit.torch.patch` / stock"),
            },
        ),
    ],
    "startup": [
        Excerpt(
            "A new process",
            "The first call in a new process, not counting imports. Each time is the median of 3 processes.",
            rows=[
                "`keepbit.torch.dropout`",
                "`keepbit.torch.masked_softmax`",
                "`keepbit.torch.attention`",
                "a patched encoder's first step",
            ],
        )
    ],
    "gpu": [
        Excerpt(f"{work} on the GPU")
        for work in ("Dropout", "dropout_add with bias", "Masked softmax", "Attention")
    ],
}


def publish(suite: str, report: Report, source: str, caveat: str) -> None:
    tables = [excerpt.text(report) for excerpt in EXCERPTS[suite]]
    write_section(PAGE, suite, "\n\n".join([*tables, f"<small>{source}</small>"]))
    if suite == "headline":
        note = f"Measured on {describe_processor()}. A speed-up below 1x is a loss.{caveat}"
        write_section(README, suite, replace(HEADLINE, note=note).text(report) + "\n")
    if suite == "sizes":
        from ._chart import draw_sizes  # matplotlib, which no other suite needs

        draw_sizes(*report.tables)
