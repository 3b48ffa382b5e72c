"""One version of a job's journal, joined to its data. Start with `Plan` in `plan.py`."""

from feedline_server.jobs.state.plan.catalog import cuts_streams
from feedline_server.jobs.state.plan.plan import PartitionFile, Plan, pass_size

__all__ = ["PartitionFile", "Plan", "cuts_streams", "pass_size"]
