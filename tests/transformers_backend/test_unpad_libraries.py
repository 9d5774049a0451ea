"""One line on real checkpoints, in the libraries that people use them with."""

import copy
from pydoc_data.topics import topics

import pytest
import torch
from transformers import (
    AutoModelForCausalLM,
    AutoTokenizer,
    DataCollatorForLanguageModeling,
    Trainer,
    TrainingArguments,
)

import keepbit.transformers as kt
from tests.transformers_backend.unpadding import work

WORDS = topics["assignment"].split()
TEXTS = [" ".join(WORDS[start : start + count]) for start, count in enumerate([40, 3, 12, 1, 25, 6])]
MINILM, MPNET = (f"sentence-transformers/all-{name}-v2" for name in ("MiniLM-L6", "mpnet-base"))


def fetched(load, name, **options):
    try:
        return load(name, **options)
    except OSError as error:
        pytest.skip(f"needs {name} from the Hugging Face Hub: {error}")


def pair(stock):
    for module in stock.modules():
        if isinstance(module, torch.nn.Dropout):
            module.p = 0.0
    return kt.patch(copy.deepcopy(stock), unpad=True), stock


def settings(kind, folder):
    """Plain gradient descent, under which equal gradients give equal weights."""
    options = {"max_steps": 2, "per_device_train_batch_size": 3, "optim": "sgd", "learning_rate": 0.05}
    return kind(folder, save_strategy="no", use_cpu=True, disable_tqdm=True, report_to=[], **options)


def assert_trained_alike(model, stock, before):
    def change(trained):
        return torch.cat([(each - before[name]).flatten() for name, each in trained.state_dict().items()])

    assert (change(model) - change(stock)).norm() < 1e-3 * change(stock).norm()


@pytest.mark.parametrize("name", [MINILM, pytest.param(MPNET, marks=pytest.mark.stress)])
def test_a_sentence_transformer_encodes(name):
    from sentence_transformers import SentenceTransformer

    model, stock = pair(fetched(SentenceTransformer, name, device="cpu"))
    torch.testing.assert_close(*(each.encode(TEXTS, convert_to_tensor=True) for each in (model, stock)))
    assert work(model.encode, TEXTS) < 0.7 * work(stock.encode, TEXTS)


def test_a_cross_encoder_ranks():
    from sentence_transformers import CrossEncoder

    model, stock = pair(fetched(CrossEncoder, "cross-encoder/ms-marco-MiniLM-L6-v2", device="cpu"))
    pairs = [("What binds a name?", text) for text in TEXTS]
    scores = [each.predict(pairs, convert_to_tensor=True) for each in (model, stock)]
    torch.testing.assert_close(*scores, rtol=1e-5, atol=1e-5)
    assert work(model.predict, pairs) < 0.6 * work(stock.predict, pairs)


@pytest.mark.stress
def test_a_sentence_transformer_trains_and_is_saved(tmp_path):
    import sentence_transformers as st
    from datasets import Dataset
    from sentence_transformers.sentence_transformer.losses import MultipleNegativesRankingLoss

    model, stock = pair(fetched(st.SentenceTransformer, MINILM, device="cpu"))
    before, data = copy.deepcopy(stock.state_dict()), Dataset.from_dict({"a": TEXTS, "b": TEXTS[::-1]})
    costs = []
    for each in (model, stock):
        arguments = settings(st.SentenceTransformerTrainingArguments, tmp_path)
        trainer = st.SentenceTransformerTrainer(
            each, arguments, data, loss=MultipleNegativesRankingLoss(each)
        )
        costs.append(work(trainer.train))
    assert costs[0] < 0.8 * costs[1]
    assert_trained_alike(model, stock, before)
    model.save(str(tmp_path / "saved"), create_model_card=False)
    loaded = st.SentenceTransformer(str(tmp_path / "saved"), device="cpu")
    torch.testing.assert_close(*(each.encode(TEXTS, convert_to_tensor=True) for each in (loaded, model)))


@pytest.mark.stress
def test_a_language_model_under_trainer(tmp_path):
    tokenizer = fetched(AutoTokenizer.from_pretrained, "distilbert/distilgpt2", pad_token="<|endoftext|>")
    model, stock = pair(fetched(AutoModelForCausalLM.from_pretrained, "distilbert/distilgpt2", n_layer=2))
    before, rows = copy.deepcopy(stock.state_dict()), [tokenizer(text) for text in TEXTS]
    collate, costs = DataCollatorForLanguageModeling(tokenizer, mlm=False), []
    for each in (model, stock):
        costs.append(work(Trainer(each, settings(TrainingArguments, tmp_path), collate, rows).train))
    assert costs[0] < 0.8 * costs[1]
    assert_trained_alike(model, stock, before)
