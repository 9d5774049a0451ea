"""Fine-tune all-MiniLM-L6-v2 with the stock Trainer, and one line of keepbit.

The model learns which topic of Python's own help a paragraph comes from. It needs transformers and
accelerate, and downloads 90 MB.

    python examples/finetune_minilm.py [--steps 40]
"""

import argparse
import random
import tempfile
from pydoc_data.topics import topics

from transformers import (
    AutoModelForSequenceClassification,
    AutoTokenizer,
    Trainer,
    TrainingArguments,
    set_seed,
)

import keepbit.torch as kb

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
TOPICS = ["debugger", "formatstrings", "string-methods", "comparisons", "attribute-access", "assignment"]


def paragraphs() -> dict[str, int]:
    """Each distinct paragraph of ten words or more, with its topic's number."""
    return {
        " ".join(paragraph.split()): label
        for label, topic in enumerate(TOPICS)
        for paragraph in topics[topic].split("\n\n")
        if len(paragraph.split()) >= 10
    }


def accuracy(evaluation) -> dict[str, float]:
    return {"accuracy": (evaluation.predictions.argmax(-1) == evaluation.label_ids).mean()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--steps", type=int, default=40)
    steps = parser.parse_args().steps

    set_seed(0)
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    model = AutoModelForSequenceClassification.from_pretrained(MODEL, num_labels=len(TOPICS))
    kb.patch(model)  # The only change.

    rows = [
        {**tokenizer(text, truncation=True, max_length=64), "label": label}
        for text, label in paragraphs().items()
    ]
    random.shuffle(rows)
    held_out, training = rows[: len(rows) // 5], rows[len(rows) // 5 :]
    print(kb.coverage(model, **tokenizer("What does patch reach?", return_tensors="pt")))

    with tempfile.TemporaryDirectory() as folder:
        settings = TrainingArguments(
            folder,
            max_steps=steps,
            per_device_train_batch_size=16,
            learning_rate=2e-4,
            save_strategy="no",
            dataloader_pin_memory=False,
        )
        trainer = Trainer(
            model,
            settings,
            train_dataset=training,
            eval_dataset=held_out,
            processing_class=tokenizer,
            compute_metrics=accuracy,
        )
        before = trainer.evaluate()["eval_accuracy"]
        trainer.train()
        after = trainer.evaluate()["eval_accuracy"]
    print(f"Accuracy on {len(held_out)} held-out paragraphs: {before:.0%} before, {after:.0%} after")


if __name__ == "__main__":
    main()
