"""The few sentences at the top of the report: the most that the folder's evidence supports."""

import math
import re
from typing import Literal, NamedTuple

from lightning_dp.accounting.budget import rounded_up
from lightning_dp.text import rounded_down
from lightning_dp.tuning.report.evidence import Evidence
from lightning_dp.tuning.report.guarantee import Guarantee

_LABEL = r"  ([A-Z][a-z ]{1,18}):"


class ReportVerdict(NamedTuple):
    """The banner of the page. `tone` sets its colour."""

    tone: Literal["good", "caution", "bad"]
    headline: str
    notes: list[str]


def verdict(evidence: Evidence) -> ReportVerdict:
    run, sweep, audit = evidence
    guarantee = run and run.guarantee
    notes = [guarantee.provenance] if guarantee and guarantee.provenance else []
    if evidence.audit_mismatch:
        notes.append(evidence.audit_mismatch)
    if (run and run.synthetic) or (sweep and sweep.synthetic):
        notes.append("The data is synthetic, so the figures say nothing about real records.")
    if run and run.tests_on_protected_units:
        notes.append("The test figures on this page come from protected people, and ε does not cover them.")
    if audit and not audit.passed:
        notes.insert(0, "The audit found more leakage than the claimed ε allows. Do not rely on that ε.")
        return ReportVerdict("bad", "The privacy audit failed", notes)
    if sweep:
        search = (
            f"Together, the private trials cost ε = {rounded_up(sweep.spent_epsilon)}. "
            "The baseline's figures and the choice of settings have no guarantee at all. Unless the search ran on "
            "public or proxy data, treat this page as you treat the data."
        )
        if sweep.shares_folder:
            notes.append("A run has also written to this folder. This page does not describe it, or count its ε.")
        if sweep.misses_tolerance:
            notes.append("The chosen settings lose more against the baseline than the tolerance allows.")
        choice = f"chose settings for ε = {rounded_up(sweep.chosen.epsilon)}" if sweep.chosen else "chose no settings"
        return ReportVerdict("caution", f"Tuning {choice}; the search itself is not private", [search, *notes])
    if guarantee:
        return _of_run(guarantee, notes)
    if audit:
        found = (
            f"The audit shows that ε is at least {rounded_down(audit.lower_bound)}. An audit cannot prove a guarantee."
        )
        if not audit.has_claim:
            return ReportVerdict("bad", "Not private: the audited training claims no guarantee", [found, *notes])
        if not audit.could_refute:
            return ReportVerdict("caution", "The audit was too small to test the claim", [found, *notes])
        return ReportVerdict(
            "good", f"The audit found nothing against ε = {rounded_up(audit.claimed)}", [found, *notes]
        )
    unknown = "Nothing in this folder shows that the model was trained with differential privacy."
    return ReportVerdict("bad", "Not private: no guarantee is on record", [unknown, *notes])


def _of_run(guarantee: Guarantee, notes: list[str]) -> ReportVerdict:
    if guarantee.epsilon == math.inf:
        warning = "The model can reveal its training data. Treat it as you treat that data."
        return ReportVerdict("bad", "Not private: this model has no guarantee", [warning, *notes])
    caveats = [text for label, text in statement_terms(guarantee.statement) if label == "Caveat"]
    if guarantee.planned_epsilon is not None and guarantee.planned_epsilon > guarantee.epsilon:
        planned = rounded_up(guarantee.planned_epsilon)
        caveats.append(f"If the run was stopped because of its results, the guarantee is the planned ε = {planned}.")
    if guarantee.unit == "row":
        notes.append("The guarantee is for each row. A person with many rows is protected less.")
    headline = f"Differentially private with ε = {rounded_up(guarantee.epsilon)}"
    headline += f" for each {guarantee.unit}" if guarantee.unit else ""
    if caveats or guarantee.has_caveats:
        return ReportVerdict("caution", f"{headline}, with caveats", [*caveats, *notes])
    return ReportVerdict("good", headline, notes)


def statement_terms(statement: str) -> list[tuple[str, str]]:
    """Undo the terminal layout of a statement: `  Label: text`, wrapped under itself. Other lines get no label."""
    unwrapped = re.sub(rf"\n(?!{_LABEL}) +", " ", statement)
    labelled = ((re.fullmatch(rf"{_LABEL} *(.*)", line), line) for line in unwrapped.splitlines() if line)
    return [(match[1], match[2]) if match else ("", line.strip()) for match, line in labelled]
