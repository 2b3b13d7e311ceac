"""Ragged examples share a few passes, and still get the gradient that each has alone and unpadded."""

import pandas as pd
import pytest
import torch
import torch.nn.functional as F
import transformers as hf
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence, pad_sequence
from torch.utils.data import DataLoader

from lightning_dp import DPStrategy, PerSampleGradients, PrivacyError, PrivacyUnits
from lightning_dp.data.padding import padded_size
from lightning_dp.engine import ClippedSum
from tests.helpers import Gradients, Task, clip_and_sum, clipped_sum, example_gradients, quiet_trainer, relative_error

LENGTHS = [3, 30, 7, 16, 12, 17, 5, 40, 9, 21, 2, 33]
SHAPE = {"vocab_size": 50, "hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
NO_DROPOUT = {"hidden_dropout_prob": 0, "attention_probs_dropout_prob": 0}


def texts(lengths=LENGTHS):
    return [torch.randint(3, 50, (length,)) for length in lengths]


def padded(rows, filler=0, side="right"):
    return pad_sequence(list(rows), batch_first=True, padding_value=filler, padding_side=side)


def sentences(filler=0, side="right", masks=True):
    def collate(rows):
        mask = {"attention_mask": padded(map(torch.ones_like, rows), 0, side)} if masks else {}
        labels = torch.stack([row[0] % 2 for row in rows])
        return hf.BatchEncoding({"input_ids": padded(rows, filler, side), "labels": labels, **mask})

    return collate


def continuations(rows):
    return {
        "input_ids": padded(rows),
        "labels": padded(rows, -100),
        "attention_mask": padded(map(torch.ones_like, rows)),
    }


def translations(rows):
    return continuations(rows) | {"labels": padded([row[: 2 + int(row[0]) % 20] for row in rows], -100)}


def with_lengths(rows):
    return padded(rows), torch.tensor([len(row) for row in rows])


def sorted_by_time(rows):
    rows = sorted(rows, key=len, reverse=True)
    return pad_sequence(rows), torch.tensor([len(row) for row in rows])


def bert(**options):
    return hf.BertForSequenceClassification(hf.BertConfig(**SHAPE, **NO_DROPOUT, **options))


def own_loss(net, batch):
    return net(**batch).loss


class Packed(nn.Module):
    def __init__(self, kind, batch_first=True, averages_padding=False):
        super().__init__()
        self.table, self.recurrent = nn.Embedding(50, 6), kind(6, 5, 2, bidirectional=True)
        self.batch_first, self.averages_padding = batch_first, averages_padding

    def forward(self, ids, lengths):
        packed = pack_padded_sequence(self.table(ids), lengths.cpu(), self.batch_first, enforce_sorted=False)
        outputs, final = self.recurrent(packed)
        outputs, lengths = pad_packed_sequence(outputs, batch_first=True)
        pooled = outputs.mean(1) if self.averages_padding else outputs.sum(1) / lengths[:, None]
        return pooled.square().sum() + final[0].square().sum()


class Strided(nn.Module):
    """It masks its outputs, but at every other length the last of them has seen padding."""

    def __init__(self):
        super().__init__()
        self.table, self.convolution = nn.Embedding(50, 4), nn.Conv1d(4, 4, 3, stride=2, padding=1)

    def forward(self, ids, lengths):
        mask = torch.arange(0, ids.shape[1], 2) < lengths[:, None]
        return (self.convolution(self.table(ids).mT).square().sum(1) * mask).sum()


class Transcribing(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(50, 50)

    def forward(self, ids, lengths):
        return F.ctc_loss(self.table(ids).log_softmax(2).transpose(0, 1), ids[:, :2], lengths, lengths.clamp(max=1))


def called(net, batch):
    return net(*batch)


def t5():
    config = hf.T5Config(
        vocab_size=50,
        d_model=16,
        d_kv=8,
        d_ff=16,
        num_layers=1,
        num_heads=2,
        dropout_rate=0,
        decoder_start_token_id=0,
        use_cache=False,
    )
    return hf.T5ForConditionalGeneration(config)


def roberta():
    return hf.RobertaForSequenceClassification(hf.RobertaConfig(**SHAPE, **NO_DROPOUT))


#: The model, its loss, the collate function, and the most passes that it may take, or None if it must not be padded.
CASES = {
    "BERT": (bert, own_loss, sentences(), 3),
    "a filler of 1": (roberta, own_loss, sentences(filler=1), 3),
    "positions that end before a padded size": (lambda: bert(max_position_embeddings=40), own_loss, sentences(), 4),
    "causal": (lambda: hf.LlamaForCausalLM(hf.LlamaConfig(**SHAPE, use_cache=False)), own_loss, continuations, 3),
    "on the left": (
        lambda: hf.LlamaForSequenceClassification(hf.LlamaConfig(**SHAPE, pad_token_id=0, use_cache=False)),
        own_loss,
        sentences(side="left"),
        3,
    ),
    "two lengths": (t5, own_loss, translations, 6),
    "packed GRU": (lambda: Packed(nn.GRU), called, with_lengths, 3),
    "packed LSTM, sorted, time first": (lambda: Packed(nn.LSTM, batch_first=False), called, sorted_by_time, 3),
    "CTC": (Transcribing, called, with_lengths, 3),
    "masked at some lengths only": (Strided, called, with_lengths, 12),
    "no mask": (bert, own_loss, sentences(masks=False), None),
    "no mask, and a filler of 1": (roberta, own_loss, sentences(filler=1, masks=False), None),
    "absolute positions on the left": (bert, own_loss, sentences(side="left"), None),
    "packed, with a mean over the padding": (lambda: Packed(nn.GRU, averages_padding=True), called, with_lengths, None),
}


@pytest.fixture
def passes(monkeypatch):
    sizes, add_batch = [], ClippedSum.add_batch

    def counted(self, gradients, size, present=None):
        sizes.extend([size] if type(self) is ClippedSum else [])
        add_batch(self, gradients, size, present)

    monkeypatch.setattr(ClippedSum, "add_batch", counted)
    return sizes


@pytest.mark.filterwarnings("ignore:Examples of different shapes", "ignore:Private gradients.*pack_padded")
@pytest.mark.parametrize(("model", "loss", "collate", "most_passes"), CASES.values(), ids=CASES)
def test_the_sum_is_that_of_the_loop_over_unpadded_examples(model, loss, collate, most_passes, passes):
    task, rows = Task(model(), loss), texts()
    gradients = example_gradients(task, rows, collate)
    clip = float(gradients.norm(dim=1).median())
    assert relative_error(clipped_sum(task, rows, clip, collate), clip_and_sum(gradients, clip)) < 1e-5
    assert len(passes) <= most_passes if most_passes else len(passes) == len(rows)


@pytest.mark.parametrize("physical_size", [None, 2])
def test_a_person_is_padded_by_their_own_longest_row(physical_size, passes):
    task, rows, owners = Task(bert(), own_loss), texts(), torch.tensor([0, 0, 1, 1, 1, 2, 3, 3, 4, 4, 5, 6])
    by_row = example_gradients(task, rows, sentences())
    gradients = torch.stack([by_row[owners == owner].mean(0) for owner in range(7)])
    clip, options = float(gradients.norm(dim=1).median()), {"max_physical_batch_size": physical_size}
    total = clipped_sum(task, PrivacyUnits(rows, owners), clip, sentences(), strategy=options)
    assert relative_error(total, clip_and_sum(gradients, clip)) < 1e-5
    assert physical_size or sorted(passes) == [2, 2, 3]


@pytest.mark.filterwarnings("ignore:Examples of different shapes")
@pytest.mark.parametrize("masks", [True, False])
@pytest.mark.parametrize("lengths", [[60] + [5] * 11, [5] * 11 + [60], [60, *LENGTHS]])
def test_removing_the_longest_record_moves_the_sum_by_at_most_c(lengths, masks):
    task, rows, collate = Task(bert(), own_loss), texts(lengths), sentences(masks=masks)
    fewer = [row for row in rows if len(row) < 60]
    assert (clipped_sum(task, rows, 0.01, collate) - clipped_sum(task, fewer, 0.01, collate)).norm() <= 0.01 * 1.0002


def test_a_model_that_masks_only_some_rows_is_refused_and_runs_unpadded():
    def loss(net, batch):
        ids, lengths = batch
        counted = (torch.arange(ids.shape[1]) < lengths[:, None]) | (ids[:, :1] > 2)
        return (net(ids).square().sum(2) * counted).sum()

    task, loader = Task(nn.Embedding(50, 4), loss), DataLoader(texts(), 4, collate_fn=with_lengths)
    with pytest.raises(PrivacyError, match="masks it only in part"):
        quiet_trainer().fit(task, loader)
    seen = Gradients()
    quiet_trainer(DPStrategy(1.0), [seen, PerSampleGradients(padding=False)]).fit(task, loader)
    assert len(seen.steps) == 3


def test_dropout_does_not_stop_padding(passes):
    task = Task(hf.BertForSequenceClassification(hf.BertConfig(**SHAPE)), own_loss)
    clipped_sum(task, texts(), 1.0, sentences())
    assert len(passes) == 3
    assert all(module.training for module in task.modules())


def test_frames_with_a_mask_and_a_target_for_each(passes):
    def collate(rows):
        return padded(rows), padded([torch.ones(len(row), dtype=torch.bool) for row in rows])

    def loss(net, batch):
        return (F.mse_loss(net(batch[0]), batch[0], reduction="none").sum(2) * batch[1]).sum() / batch[1].sum()

    task, rows = Task(nn.Linear(3, 3), loss), [torch.randn(length, 3) for length in LENGTHS]
    expected = clip_and_sum(example_gradients(task, rows, collate), 1.0)
    assert relative_error(clipped_sum(task, rows, 1.0, collate), expected) < 1e-5
    assert len(passes) == 3


@settings(derandomize=True, deadline=None, database=None)
@given(st.integers(1, 5000))
def test_padding_at_most_doubles_a_length(size):
    assert size <= padded_size(size) <= max(16, 2 * size - 1)
    assert padded_size(padded_size(size)) == padded_size(size)


def test_what_stays_ragged_says_so_with_its_cost():
    with pytest.warns(UserWarning, match=r"separate passes \(this step took [\d.]+ times.*masks that padding"):
        clipped_sum(Task(bert(), own_loss), texts(), 1.0, sentences(masks=False))


def test_a_slow_spot_names_its_line_and_its_cost():
    def loss(net, batch):
        return net(batch[0]).sum() * torch.unique(batch[0] > 9).numel()

    line = loss.__code__.co_firstlineno + 1
    with pytest.warns(UserWarning, match=rf"slower path \(this step took .*test_padding.py:{line}"):
        clipped_sum(Task(nn.Linear(4, 1), loss), [(row,) for row in torch.randn(4, 4)], 1.0)


def test_an_object_that_every_batch_carries_keeps_the_fast_route(passes):
    columns = pd.Index(["age", "weight"])

    def loss(net, batch):
        return net(batch["rows"][:, batch["columns"].get_indexer(pd.Index(["weight"]))]).square().sum()

    def collate(rows):
        return {"rows": torch.stack(rows), "columns": columns}

    task, rows = Task(nn.Linear(1, 1), loss), list(torch.randn(12, 2))
    expected = clip_and_sum(example_gradients(task, rows, collate), 1.0)
    assert relative_error(clipped_sum(task, rows, 1.0, collate), expected) < 1e-5
    assert passes == [12]


@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed"])
def test_one_record_cannot_turn_on_padding_that_changes_the_others(precision):
    """The rows that are looked at are alike, but for the one that is removed."""
    lengths = [20 if row % 3 == 0 else 21 + 2 * (row % 5) for row in range(190)]
    task, rows = Task(Strided(), called), texts(lengths)
    totals = [
        clipped_sum(task, [first, *rows[1:]], 0.01, with_lengths, precision=precision) for first in texts([20, 24])
    ]
    assert (totals[0] - totals[1]).norm() <= 0.02 * 1.05
