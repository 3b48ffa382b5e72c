"""From a source's shards to its samples: pack, binpack, pad, bucket, and the evaluation split.

Packing comes before ordering, so a packed row is a plain sample and there is no buffer to
checkpoint. Start with `build_layout` in `build_samples.py`. `subsets.py` picks the records of a
group or a split, `documents.py` finds their tokens, `segments.py` cuts them and arranges them in
rows, and `index_files.py` writes that down.
"""
