"""A stored job: its journal of events, its run state, and the plan that they give.

Start with `Job.transact` in `job.py`, through which every write goes. `journal/` has the events,
`run_state.py` and `run.py` the cursor, the horizon and the readers, and `plan.py` what is in each
step. `mirror.py` notices when the store has lost a write.
"""
