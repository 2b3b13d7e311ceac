import json
import os

import lightning as L
import numpy as np
import pytest
import torch

from lightning_dp import DPStrategy
from lightning_dp.cli import main
from lightning_dp.recipes.errors import RecipeError
from lightning_dp.recipes.recommender import RatingsData, Recommender
from lightning_dp.recipes.recommender.examples import MAX_HISTORY, Rated
from lightning_dp.recipes.recommender.items import ItemSpace
from lightning_dp.recipes.recommender.network import LikeNetwork

SMALL = ["--data.hash_buckets=4096", "--trainer.accelerator=cpu"]
QUIET = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False, "enable_model_summary": False}


@pytest.fixture
def run(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "environ", os.environ.copy())

    def run(*arguments):
        assert main(["run", *map(str, arguments), *SMALL, "--out", "run"]) == 0
        return json.loads((tmp_path / "run/result.json").read_text())

    return run


def ratings_file(path, rows, header="user,item,rating"):
    path.write_text("".join(f"{','.join(map(str, row))}\n" for row in [[header], *rows]))
    return path


def load(path, **options):
    return RatingsData(str(path), **{"scale": 10, "hash_buckets": 4096, **options})


def fit(data, epochs=1, **options):
    trainer = L.Trainer(max_epochs=epochs, accelerator="cpu", **QUIET, **options)
    trainer.fit(Recommender(), datamodule=data)
    return trainer


def test_a_private_run_learns_and_marks_its_test_figures(run):
    result = run("recommender", "--data.synthetic_size=2000", "--trainer.max_epochs=20")
    assert (result["unit"], result["synthetic"], result["test_metrics_private"]) == ("user", True, False)
    assert 2.9 < result["epsilon"] <= 3
    assert result["test_auroc"] > 0.7
    assert "not private" in result["statement"]


def test_the_quoted_schedule_reports_its_large_epsilon(run):
    result = run("recommender-fixed-decay", "--data.synthetic_size=1500")
    assert result["epsilon"] > 20
    assert "0.8 falling to 0.3" in " ".join(result["statement"].split())


def test_no_output_holds_an_id_or_anything_sized_by_the_users(run, tmp_path):
    rows = [(f"MARKEDUSER{user}", f"MARKEDITEM{item}", item) for user in range(37) for item in range(11)]
    path = ratings_file(tmp_path / "ratings.csv", rows)
    run("recommender", "--data.path", path, "--data.scale=10", "--trainer.max_epochs=1", "--noise-multiplier=1")
    assert not any(b"MARKED" in file.read_bytes() for file in (tmp_path / "run").rglob("*") if file.is_file())
    weights = torch.load(tmp_path / "run/last.ckpt", weights_only=True)["state_dict"]
    assert not any(37 in tensor.shape for tensor in weights.values())
    assert weights["network.item.weight"].all()  # noise hides which slots were rated


@pytest.mark.parametrize("clicks", [False, True])
def test_a_label_never_enters_its_own_example_even_if_repeated(clicks):
    network = LikeNetwork(ItemSpace.of({}, 8), clicks)
    for parameter in network.parameters():
        torch.nn.init.normal_(parameter)
    slots = torch.tensor([[1, 1, 2, 3]])
    liked, disliked = (Rated(slots, slots, torch.tensor([[own, own, 1.0, -2.0]])) for own in (2.0, -7.0))
    first, second = (network(rated, rated).logit[0] for rated in (liked, disliked))
    assert torch.equal(first[:2], second[:2])
    assert (first[2:] != second[2:]).all()


def test_rows_hold_each_training_rating_once_and_histories_hold_no_test_rating():
    data = RatingsData(synthetic_size=300, validation_fraction=0.2)
    positions, users = data.examples.rows(data.in_training)
    assert len(users) > data.users
    assert sorted(positions[positions >= 0]) == np.flatnonzero(data.in_training).tolist()
    assert (data.examples.users[positions] == users[:, None])[positions >= 0].all()

    data.examples.margins[~data.in_training] = 99
    batches = list(data.examples.questions(data.in_test, data.in_training, processes=7))
    asked = torch.cat([batch.positions for batch in batches])
    assert len(asked) % 7 == 0
    assert sorted(asked[asked >= 0].tolist()) == np.flatnonzero(data.in_test).tolist()
    assert not any((batch.history.margins == 99).any() for batch in batches)


def test_without_noise_or_clipping_private_training_is_the_baseline():
    baseline, private = (
        fit(RatingsData(synthetic_size=200, hash_buckets=4096, test_fraction=0, batch_size=200), 3, strategy=strategy)
        for strategy in ("auto", DPStrategy(noise_multiplier=0.0, max_grad_norm=1e6))
    )
    torch.testing.assert_close(private.model.state_dict(), baseline.model.state_dict(), atol=2e-3, rtol=0)


def test_rare_clicks_are_learned(tmp_path):
    random = np.random.default_rng(0)
    logits = random.normal(-3, 1, (400, 1)) + random.normal(0, 1, 50)
    rows = [(*pair, int(click)) for pair, click in np.ndenumerate(random.logistic(logits) > 0)]
    data = load(ratings_file(tmp_path / "log.csv", rows, "user,item,click"), scale=None)
    trainer = fit(data, 30)
    assert trainer.test(trainer.model, datamodule=data, verbose=False)[0]["test_auroc"] > 0.75


def test_the_checkpoint_alone_predicts_every_row_from_the_files_histories(tmp_path):
    catalogue = ratings_file(tmp_path / "items.csv", [(1, "Drama", 1990), (2, "War", "")], "item,genres,year")
    ratings = ratings_file(tmp_path / "ratings.csv", [(user, item, 7 + item) for user in range(9) for item in range(3)])
    fit(load(ratings, catalogue=str(catalogue))).save_checkpoint("last.ckpt")
    catalogue.unlink()
    model = Recommender.load_from_checkpoint("last.ckpt").eval()

    rows = [("fan", 1, ""), ("critic", 1, ""), ("007", 1, ""), ("fan", "new", 10), ("critic", "new", 2)]
    table = model.predict_file(ratings_file(tmp_path / "ask.csv", rows))
    assert table["user"].tolist() == [row[0] for row in rows]
    assert table["history"].tolist() == [1, 1, 0, 0, 0]
    assert table["probability"][0] > table["probability"][2] > table["probability"][1]

    heavy = model.predict_file(ratings_file(tmp_path / "ask.csv", [("bot", item, 9) for item in range(3000)]))
    assert heavy["history"].between(MAX_HISTORY // 2, MAX_HISTORY).all()
    with pytest.raises(RecipeError, match=r"line 2: `rating` is '11'.*trained on that scale"):
        model.predict_file(ratings_file(tmp_path / "ask.csv", [("fan", 1, 11)]))


def test_a_resume_continues_but_not_on_another_scale(run, capsys):
    options = ["recommender", "--data.synthetic_size=100", "--noise-multiplier=2"]
    first = run(*options, "--trainer.max_epochs=1")
    options += ["--trainer.max_epochs=2", "--ckpt_path", "run/last.ckpt"]
    assert run(*options)["steps"] == 2 * first["steps"]
    assert main(["run", *options, *SMALL, "--data.like_threshold=6", "--out", "run"]) != 0
    assert "trained with another" in capsys.readouterr().err
