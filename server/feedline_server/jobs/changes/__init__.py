"""All that adds sources or changes to a job, and the background work that this takes.

Start with `schedule.py`, where a change gets its step; `resolve.py` works out what is stored, and
`checks.py` refuses a log that cannot be served. `trainer.py` takes changes from inside a run,
`initialize.py` prepares a new job, and `background.py` runs the preparation of all, on the replica
that `claims.py` chooses.
"""
