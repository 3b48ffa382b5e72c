"""Feedline in training frameworks. Each module imports its own framework, and this one none."""
