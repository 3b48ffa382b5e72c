"""What is on disk: the cache's entries, the files in them, and the manifests that name them.

Start with `Cache` in `entries.py`. A shard (`shard_files.py`) holds one input file's records, and a
layout (`sample_files.py`) says where a source's samples are in their `token_files.py`, which may be
the user's own (`in_place.py`). All of it is a stored format. `checksums.py` tells damage,
`locks.py` lets writers take turns, and `maps.py` holds the memory maps.
"""
