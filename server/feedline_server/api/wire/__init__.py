"""Between the proto and the jobs layer: `messages.py`, and `direct.py` for direct reads."""
