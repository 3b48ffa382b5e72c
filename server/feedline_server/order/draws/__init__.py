"""What one source's draws give, if it is repacked, has grown or has lost records.

Start with `SourceOrder` in `source_order.py`.
"""
