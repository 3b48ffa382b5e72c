"""Feedline in training frameworks: `transformers.py`, `lightning.py` and `torchtitan.py`.

Each keeps the framework's steps, epochs and checkpoints aligned with the job's, through the
Loader's public methods. Each imports its own framework, and this package imports none.
"""
