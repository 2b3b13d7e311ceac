import io
import json
from pathlib import Path

import lightning as L
import pandas as pd
import pytest
import torch
from transformers import BertConfig, BertModel, BertTokenizer, ByT5Tokenizer, T5Config, T5Model

from lightning_dp import DPStrategy, PrivacyBudget
from lightning_dp.recipes.errors import RecipeError
from lightning_dp.recipes.text import TextClassifier, TextData
from lightning_dp.recipes.text.encoders import Encoder, pad
from lightning_dp.recipes.text.features import embed_all
from lightning_dp.recipes.text.synthetic import synthetic_reviews
from tests.cli.conftest import cli  # noqa: F401

TEXTS = ["good", "the food was bad", "the room was good", "the view was good and the food was good"]


def reviews(customers):
    table = synthetic_reviews(customers)
    return pd.DataFrame({table.names[key]: column.to_pandas() for key, column in table.columns.items()})


def test_a_run_learns_resumes_predicts_and_writes_nothing_from_any_row(cli):  # noqa: F811
    table = reviews(800).astype({"customer_id": str})
    table.loc[:9, ["customer_id", "text"]] = "ZQXZQXCUSTOMER", "zqxzqxword"
    table.assign(label=table.label.map({0: "Angry", 1: "glad"})).to_csv("reviews.tsv", sep="\t", index=False)
    run = ["run", "text", "--data.path", "reviews.tsv", "--model.backbone", "tiny", "--out", "run"]
    run += ["--trainer.accelerator", "cpu", "--trainer.strategy.unsafe_seed", 0]
    classes = ["--model.classes", "[angry, glad, unused]"]
    resume = ["--trainer.max_epochs", 4, "--epsilon", 8, "--ckpt_path", "run/last.ckpt"]

    first = cli(*run, *classes, "--trainer.max_epochs", 2)
    before = torch.load("run/last.ckpt")
    swapped = cli(*run, "--model.classes", "[glad, angry, unused]", *resume)
    assert swapped.status
    assert "model.classes" in swapped.err
    second = cli(*run, *classes, *resume)
    after = torch.load("run/last.ckpt")
    assert (first.status, second.status) == (0, 0)
    assert after["global_step"] > before["global_step"]
    assert before["state_dict"]["centre"].any()
    assert torch.equal(after["state_dict"]["centre"], before["state_dict"]["centre"])
    result = json.loads(Path("run/result.json").read_text())
    assert result["unit"] == "customer"
    assert result["test_accuracy"] > 0.75
    assert result["test_auroc"] > 0.8

    written = b"".join(file.read_bytes() for file in Path("run").iterdir() if file.is_file()).decode("latin-1")
    for text in (written, first.out, first.err):
        assert "zqxzqx" not in text.lower()

    Path("new.csv").write_text('text\n"the food was great, the view was superb"\nthe room was awful and dull\n')
    predicted = pd.read_csv(io.StringIO(cli("predict", "run/last.ckpt", "new.csv").out))
    assert predicted.prediction.tolist() == ["glad", "angry"]
    assert list(predicted)[2:] == ["probability_angry", "probability_glad", "probability_unused"]


@pytest.mark.parametrize("finetune", ["head", "lora", "full"])
def test_it_trains_the_weights_that_were_asked_for_and_its_checkpoint_restores_them(finetune):
    model, data = TextClassifier("tiny", finetune), TextData(synthetic_size=30, batch_size=12)
    before = {name: weight.clone() for name, weight in model.named_parameters()}
    privacy = {"strategy": DPStrategy(unsafe_seed=0), "callbacks": [PrivacyBudget(epsilon=3.0)]}
    trainer = L.Trainer(max_epochs=1, accelerator="cpu", logger=False, enable_checkpointing=False, **privacy)
    trainer.fit(model, datamodule=data)
    changed = {name for name, weight in model.named_parameters() if not torch.equal(weight, before[name])}
    adapters = {name for name in before if "lora_" in name}
    assert bool(adapters) == (finetune == "lora")
    assert changed == (set(before) if finetune == "full" else {"head.weight", "head.bias", *adapters})

    trainer.save_checkpoint("model.ckpt")
    loaded = TextClassifier.load_from_checkpoint("model.ckpt", weights_only=True)
    pd.DataFrame({"id": range(4), "text": TEXTS}).to_csv("new.csv", index=False)
    predicted = loaded.predict_file(Path("new.csv"))
    assert predicted.id.tolist() == ["0", "1", "2", "3"]
    expected = model(pad(model.encoder.tokenize(TEXTS))).softmax(dim=1)[:, 1]
    assert predicted.probability_1.tolist() == pytest.approx(expected.tolist(), abs=1e-4)


def test_no_other_text_changes_a_texts_features_even_by_rounding():
    encoder = Encoder("tiny", 16, "head", 1)
    tokens = encoder.tokenize([*TEXTS, *reviews(100).text])
    together = embed_all(encoder, tokens, "")
    for row in (0, 2, len(tokens) - 1):
        assert torch.equal(embed_all(encoder, [tokens[row]], "")[0], together[row])


def test_a_saved_model_brings_its_weights_and_its_tokenizer():
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "good", "bad"]
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    network = BertModel(BertConfig(vocab_size=len(words), max_position_embeddings=16, **sizes))
    network.save_pretrained("mine")
    BertTokenizer({word: index for index, word in enumerate(words)}).save_pretrained("mine")

    encoder = TextClassifier("mine", max_tokens=8).encoder
    assert [ids.tolist() for ids in encoder.tokenize(["Good", "bad " * 20])] == [[2, 5, 3], [2, *[6] * 6, 3]]
    assert torch.equal(encoder.network.get_input_embeddings().weight, network.get_input_embeddings().weight)
    with pytest.raises(RecipeError, match=r"max_tokens` must be from 8 to 16"):
        TextClassifier("mine")
    with pytest.raises(RecipeError, match=r"model.backbone.* is not available"):
        TextClassifier("./not/a/model")


def test_a_sequence_to_sequence_model_gives_its_encoder_with_no_dropout():
    T5Model(T5Config(vocab_size=384, d_model=8, d_kv=4, d_ff=8, num_layers=1, dropout_rate=0.5)).save_pretrained("t5")
    ByT5Tokenizer().save_pretrained("t5")
    encoder = Encoder("t5", 64, "full", 1)
    tokens = encoder.tokenize(TEXTS)
    torch.testing.assert_close(encoder.train()(**pad(tokens)), embed_all(encoder, tokens, ""))


def test_dropping_a_trained_person_after_a_fit_reads_only_the_test_split_again():
    Path("rows.csv").write_text("text,label,user,split\na,1,7,training\nb,0,8,training\nc,1,7,test\nd,0,9,test\n")
    model, data = TextClassifier("tiny"), TextData("rows.csv")
    trainer = L.Trainer(max_epochs=1, accelerator="cpu", logger=False, enable_checkpointing=False)
    trainer.fit(model, datamodule=data)
    training = data.datasets["training"]
    data.drop_protected_held_out_rows()
    trainer.test(model, datamodule=data)
    assert data.datasets["training"] is training
    assert [label.item() for _, label in data.datasets["test"]] == [0]
