"""Estimate a sentiment classifier's uncertainty with mc_dropout, and plot it.

In eval the model gives each sentence one number. Sampling its dropout shows how firm that number is. It
needs transformers and matplotlib, and downloads 270 MB.

    python examples/mc_dropout_uncertainty.py [--samples 50] [--output uncertainty.png]
"""

import argparse

import torch
from matplotlib.figure import Figure
from torch import Tensor
from transformers import AutoModelForSequenceClassification, AutoTokenizer

import keepbit.torch as kb

MODEL = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
SENTENCES = [
    "A wonderful film from start to finish.",
    "Two hours that I will never get back.",
    "Dull, ugly and far too long.",
    "It is not the worst film of the year.",
    "I cannot say that I disliked it.",
    "Lovely pictures, shame about the plot.",
    "The film starts at eight.",
    "There is a table in the kitchen.",
]


def plot(in_eval: Tensor, samples: Tensor) -> Figure:
    figure = Figure(figsize=(9, 4.5), layout="constrained")
    axes = figure.subplots()
    rows = torch.arange(len(SENTENCES))
    scattered_rows = rows + torch.linspace(-0.25, 0.25, len(samples))[:, None]
    axes.scatter(samples, scattered_rows, s=10, alpha=0.5, label="with mc_dropout")
    axes.scatter(in_eval, rows, marker="|", s=400, color="black", label="in eval")
    axes.set_yticks(rows, SENTENCES)
    axes.invert_yaxis()
    axes.set(xlabel="Chance that the sentence is positive", title=f"{len(samples)} samples for each sentence")
    figure.legend(loc="outside lower right", ncols=2, markerscale=0.8, frameon=False)
    return figure


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--samples", type=int, default=50)
    parser.add_argument("--output", default="uncertainty.png")
    options = parser.parse_args()

    torch.manual_seed(0)
    model = AutoModelForSequenceClassification.from_pretrained(MODEL).eval()
    batch = AutoTokenizer.from_pretrained(MODEL)(SENTENCES, padding=True, return_tensors="pt")

    def chance_of_positive() -> Tensor:
        return model(**batch).logits.softmax(-1)[:, model.config.label2id["POSITIVE"]]

    in_eval = chance_of_positive()
    with kb.mc_dropout(model):
        samples = torch.stack([chance_of_positive() for _ in range(options.samples)])

    print("eval  sampled")
    for sentence, single, sampled in zip(SENTENCES, in_eval, samples.T, strict=True):
        print(f"{single:.2f}  {sampled.mean():.2f} ± {sampled.std():.2f}  {sentence}")
    plot(in_eval, samples).savefig(options.output, dpi=120)
    print(f"Wrote {options.output}")


if __name__ == "__main__":
    main()
