"""From a listing of many small files to a few inputs of the format `files`.

`groups.py` makes them. A file's columns come from `metadata.py`, or else from `labels.py`.
"""
