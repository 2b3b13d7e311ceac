import math

import pytest

from lightning_dp import PrivacyError, files
from lightning_dp.files import Format, read_json, replacing, write_json

RECORD = Format(version=3, remedy="Use a backup.", migrations={1: lambda old: old | {"steps": old["batches"]}})


def steps_in(stored):
    return RECORD.load(stored, lambda fields: fields["steps"], "The record")


@pytest.mark.parametrize(
    "stored", [{"version": 1, "batches": 7}, {"version": 2, "steps": 7}, RECORD.stamp({"steps": 7})]
)
def test_every_earlier_version_opens(stored):
    assert steps_in(stored) == 7


@pytest.mark.parametrize("stored", [None, [], {}, {"version": 0}, {"version": "3"}, {"version": 1}, {"version": 3}])
def test_damage_is_refused_with_its_cause_and_the_remedy(stored):
    with pytest.raises(PrivacyError, match=r"^The record is damaged \(.+\)\. Use a backup\.$"):
        steps_in(stored)


def test_a_newer_record_is_not_called_damaged_even_inside_another():
    with pytest.raises(PrivacyError, match=r"^The record has format 4.*Upgrade"):
        RECORD.load(RECORD.stamp({"inner": {"version": 4}}), lambda fields: steps_in(fields["inner"]), "The outer one")


def test_json_is_strict_and_a_failed_write_leaves_the_old_file(tmp_path):
    write_json(path := tmp_path / "new" / "result.json", {"epsilon": math.inf, "values": [math.nan, 0.1]})

    def fail_half_way():
        with replacing(path) as partial:
            partial.write_text("{")
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        fail_half_way()
    assert read_json(path) == {"epsilon": None, "values": [None, 0.1]}
    assert list(path.parent.iterdir()) == [path]


def test_an_oversized_file_is_not_read(tmp_path, monkeypatch):
    write_json(tmp_path / "big.json", {"text": "x" * 100})
    monkeypatch.setattr(files, "MOST_BYTES", 50)
    with pytest.raises(PrivacyError, match=r"big\.json is over"):
        read_json(tmp_path / "big.json")
