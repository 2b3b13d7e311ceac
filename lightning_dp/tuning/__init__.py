"""Planning, tuning, auditing and the HTML report. Nothing is imported here, so that `plan` needs no torch."""
