"""Backing up and restoring all of a store's jobs at once.

Each job is saved as an export. `take.py` and `restore.py` decide what becomes of each, by comparing
two records of it (`record.py`). `folder.py` is the format on disk.
"""
