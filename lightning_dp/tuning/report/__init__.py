"""One self-contained report.html for a run, a sweep or an audit.

`evidence` gathers the folder's records, `verdict` decides what may be claimed, and `charts` and `page` show it.
"""

from lightning_dp.tuning.report.page import write_report

__all__ = ["write_report"]
