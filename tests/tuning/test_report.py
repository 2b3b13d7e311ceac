import json
import re
from html.parser import HTMLParser
from pathlib import Path

import lightning as L
import pytest
import yaml
from lightning.pytorch.loggers import CSVLogger

from lightning_dp import DPStrategy, GradientDiagnostics, Phase, PrivacyBudget, PrivacyError
from lightning_dp.accounting.budget import rounded_up
from lightning_dp.tuning.report import write_report
from lightning_dp.tuning.report.history import read_history
from tests.helpers import quiet_trainer
from tests.strategy.helpers import Validated, loader

MARKUP = "<i>$x_$</i> & 層"
RESULT = {"epsilon": 2.5, "delta": 1e-5, "unit": "patient", "units": 400, "statement": "Private.", "test_auroc": 0.9}
POINT = {"epsilon": 1.0, "mean": 0.9, "std": 0.01, "values": [0.89, 0.91], "high_variance": False}
TUNE = {
    "version": 1,
    "metric": "val_auroc",
    "mode": "max",
    "tolerance": 0.02,
    "baseline": {"mean": 0.95, "std": 0.0, "values": [0.95]},
    "curve": [POINT | {"high_variance": True}, POINT | {"epsilon": 3.0, "mean": 0.94}],
    "chosen": {"epsilon": 3.0, "mean": 0.94, "std": 0.01, "settings": {"max_grad_norm": 2.0}},
    "trials": [{"stage": "clip", "settings": {"max_grad_norm": 2.0}, "epsilon": 3.0, "delta": 1e-5, "value": None}],
    "spent": {"epsilon": 42.0, "delta": 1e-4, "trials": 14},
    "statement": "The search is not covered.",
    "cosine_grid": {"clip_norms": [1, 2], "noise_multipliers": [0, 1, 2], "cosines": [[1, 0.77, 0.5], [1, 0.6, 0.2]]},
    "best_run": "best",
}
AUDIT = {
    "version": 1,
    "epsilon_lower_bound": 1.25,
    "epsilon": 2.5,
    "delta": 1e-5,
    "confidence": 0.95,
    "canaries": 1000,
    "guesses": 100,
    "correct": 85,
    "passed": True,
    "statement": "No contradiction.",
}


class Page(HTMLParser):
    def __init__(self, folder):
        super().__init__()
        self.tags, self.attributes, self.texts = [], [], []
        self.source = write_report(folder).read_text(encoding="utf-8")
        self.feed(self.source)
        self.text = " ".join(" ".join(self.texts).split())
        self.tone, self.headline = re.search(r'class="verdict (\w+)">\s*<h2>(.*?)</h2>', self.source).groups()
        self.headline = " ".join(self.headline.split())

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.attributes += attributes

    def handle_data(self, data):
        self.texts.append(data)


def folder_of(path, **files):
    Path(path).mkdir(exist_ok=True)
    for name, content in files.items():
        Path(path, name.replace("_", ".")).write_text(
            content if isinstance(content, str) else json.dumps(content), encoding="utf-8"
        )
    return Path(path)


def train(strategy, callbacks):
    logger = CSVLogger("logs", flush_logs_every_n_steps=1)
    trainer = quiet_trainer(strategy, callbacks, logger=logger, enable_checkpointing=True, max_epochs=4)
    trainer.fit(Validated(), loader(), loader())
    return trainer, Path(logger.log_dir)


def test_a_plain_lightning_folder_gives_the_statement_and_the_charts():
    budget = PrivacyBudget(3.0, phases=[Phase(2.0, 2), Phase(1.0, 2)])
    trainer, folder = train(DPStrategy(), [budget, GradientDiagnostics()])
    page = Page(folder)
    assert page.tone == "good"
    assert f"ε = {rounded_up(trainer.strategy.report().epsilon)} for each row" in page.headline
    for part in ("Poisson sampling", "Limit: ε = 3", "Phase 2", "Noise added", "net.2", "Accuracy as ε is spent"):
        assert part in page.text


def test_steps_after_the_last_checkpoint_count():
    class Crash(L.Callback):
        def on_train_batch_end(self, trainer, *_):
            self.trainer = trainer
            if trainer.global_step == 7:
                raise RuntimeError("power cut")

    with pytest.raises(RuntimeError, match="power cut"):
        train(DPStrategy(), [PrivacyBudget(3.0), crash := Crash()])
    page = Page("logs/lightning_logs/version_0")
    assert (page.tone, "7 steps" in page.text, "planned ε" in page.text) == ("caution", True, True)
    assert rounded_up(crash.trainer.strategy.report().epsilon) in page.headline


@pytest.mark.parametrize("strategy", ["auto", DPStrategy(noise_multiplier=0.0)], ids=["ordinary", "no noise"])
def test_a_run_without_noise_is_never_called_private(strategy):
    page = Page(train(strategy, [])[1])
    assert (page.tone, page.headline[:11]) == ("bad", "Not private")
    assert "The promise" not in page.text


def test_a_result_that_the_log_has_overtaken_is_not_believed():
    page = Page(folder_of("run", result_json=RESULT, metrics_csv="epoch,privacy/epsilon,step\n0,2.5,3\n1,4.0,7\n"))
    assert (page.tone, page.headline) == ("caution", "Differentially private with ε = 4, with caveats")


def test_a_known_seed_is_a_caveat_and_stays_out_of_the_page():
    _, folder = train(DPStrategy(1.0, unsafe_seed=987654), [])
    trainer = {"strategy": {"class_path": "DPStrategy", "init_args": {"unsafe_seed": 987654}}}
    trainer["logger"] = {"class_path": "Logger", "init_args": {"api_key": "made-up-key"}}
    page = Page(folder_of(folder, config_yaml=yaml.safe_dump({"trainer": trainer})))
    assert page.tone == "caution"
    assert not re.search("987654|made-up-key", page.text)


def test_a_sweep_shows_its_whole_cost_and_marks_what_is_not_private():
    folder = folder_of("sweep", tune_json=TUNE, audit_json=AUDIT)
    folder_of(folder / "best", result_json=RESULT)
    page = Page(folder)
    assert page.tone == "caution"
    for part in ("ε = 42", "Chosen", "High variance", "Clipping and noise Not private", "0.77", "Audit Passed"):
        assert part in page.text


@pytest.mark.parametrize(
    ("change", "tone", "outcome"),
    [
        ({}, "good", "Passed"),
        ({"passed": False}, "bad", "Failed"),
        ({"epsilon": None}, "bad", "No privacy claimed"),
        ({"ceiling": 2.0}, "caution", "Inconclusive"),
    ],
)
def test_an_audit_alone(change, tone, outcome):
    page = Page(folder_of("audit", audit_json=AUDIT | change))
    assert (page.tone, f"Audit {outcome}" in page.text) == (tone, True)


def test_an_audits_bounds_are_rounded_to_their_safe_sides():
    page = Page(folder_of("audit", audit_json=AUDIT | {"epsilon_lower_bound": 1.2999, "epsilon": 2.5001}))
    assert (page.texts.count("1.29"), page.texts.count("2.501")) == (2, 2)  # in the chart and in the table
    assert "at least 1.29" in page.text


def test_a_failed_audit_overrules_the_run():
    page = Page(folder_of("run", result_json=RESULT, audit_json=AUDIT | {"passed": False}))
    assert (page.tone, "The promise" in page.text) == ("bad", False)


RAN = RESULT | {"steps": 40, "planned_steps": 50, "sample_rate": 0.1, "noise_multiplier": 1.5}
AUDITED = AUDIT | {"steps": 40, "sample_rate": 0.1, "noise_multiplier": 1.5, "settings": {"Trainer max_epochs": "4"}}


@pytest.mark.parametrize(
    ("change", "difference"),
    [
        ({"epsilon": 2.49, "noise_multiplier": 1.6, "sample_rate": 0.1001}, None),  # a smaller δ, under a budget
        ({"epsilon": 2.7}, None),  # a smaller δ, at a fixed σ
        ({"steps": 50}, None),  # the run stopped early
        ({"epsilon": 4.0, "noise_multiplier": 1.1}, "ε is 4, not 2.5"),
        ({"epsilon": None, "noise_multiplier": 0.0}, "ε is ∞, not 2.5"),
        ({"steps": 20}, "steps is 20, not 40"),
        ({"sample_rate": 0.2}, "q is 0.2, not 0.1"),
        ({"settings": {"Trainer max_epochs": "4", "AutomaticClipping": "on"}}, "AutomaticClipping is on, not unset"),
    ],
)
def test_an_audit_of_other_training_is_not_shown_as_the_runs(change, difference):
    config = "trainer: {max_epochs: 4}"
    page = Page(folder_of("run", result_json=RAN, config_yaml=config, audit_json=AUDITED | change))
    assert ("Audit Passed" in page.text) == (difference is None)
    assert difference is None or f"other training than this run. In the audit, {difference}." in page.text


def test_noised_figures_are_shown_with_their_error():
    noised = {"private_val_auroc": 0.8125, "private_val_auroc_error": 0.0312, "private_means": 2, "metric_releases": 5}
    page = Page(folder_of("run", result_json=RESULT | noised))
    assert "Final figures test_auroc 0.9 private_val_auroc 0.8125 ± 0.031 Those with ±" in page.text
    assert "Partly covered by ε" in page.text


def test_a_run_that_went_on_without_privacy_is_not_called_private():
    _, folder = train(DPStrategy(1.0), [])
    (checkpoint,) = folder.glob("checkpoints/*.ckpt")
    trainer = quiet_trainer("auto", max_epochs=5)
    trainer.fit(Validated(), loader(), loader(), ckpt_path=checkpoint)
    trainer.save_checkpoint(checkpoint)
    page = Page(folder)
    assert (page.tone, page.headline[:11]) == ("bad", "Not private")


def test_a_sweep_says_if_its_data_is_synthetic_or_a_run_shares_its_folder():
    page = Page(folder_of("sweep", tune_json=TUNE | {"synthetic": True}, metrics_csv="step\n0\n"))
    assert "The data is synthetic" in page.text
    assert "A run has also written to this folder" in page.text


def test_names_stay_text_and_nothing_is_fetched():
    log = f"epoch,step,privacy/epsilon,privacy/snr/{MARKUP},privacy/noise_std/{MARKUP}\n0,1,2.5,0.5,0.1\n"
    folder = folder_of("sweep", tune_json=TUNE | {"metric": MARKUP, "statement": MARKUP})
    folder_of(folder / "best", result_json=RESULT | {"unit": MARKUP}, metrics_csv=log)
    page = Page(folder)
    assert page.texts.count(MARKUP) >= 6
    assert not {"i", "script", "link", "img", "image", "iframe"} & set(page.tags)
    assert all(value.startswith("#") for name, value in page.attributes if name.endswith(("href", "src")))
    assert "//" not in page.source


def test_layers_are_averaged_over_the_run_and_put_in_order():
    log = "epoch,privacy/epsilon,privacy/snr/h.10,privacy/snr/h.2,step\n0,1,0.5,,3\n1,2,0.25,4,7\n"
    history = read_history(folder_of("run", metrics_csv=log) / "metrics.csv")
    assert list(history.by_layer("snr").items()) == [("h.2", 4), ("h.10", 0.375)]


def test_a_resumed_and_then_killed_log_has_each_epoch_once():
    log = "\ufeffepoch,privacy/epsilon,step\n0,1.0,3\n1,2.0,7\n2,2.5,11\n\n1,2.75,7\n2,3"
    history = read_history(folder_of("run", metrics_csv=log) / "metrics.csv")
    assert history.series("privacy/epsilon") == ([1, 2], [1.0, 2.75])


@pytest.mark.parametrize(
    ("files", "cause"),
    [
        ({}, "holds none of"),
        ({"result_json": "{"}, "result.json"),
        ({"result_json": RESULT | {"epsilon": -1}}, "ε is -1"),
        ({"metrics_csv": "epoch;step\n0;1\n"}, "comma-separated"),
        ({"metrics_csv": "privacy/epsilon,step\nthree,1\n"}, "line 2"),
        ({"tune_json": TUNE | {"version": 2}}, "format 2"),
        ({"tune_json": TUNE | {"best_run": ".."}}, "outside"),
        ({"audit_json": {"version": 1}}, "'epsilon_lower_bound' is missing"),
        ({"last_ckpt": "text"}, "damaged"),
    ],
)
def test_an_unreadable_folder_is_refused_and_gets_no_report(files, cause):
    with pytest.raises(PrivacyError, match=cause):
        write_report(folder_of("run", **files))
    assert not Path("run/report.html").exists()
