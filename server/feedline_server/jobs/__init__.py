"""Jobs: the one layer that joins the order, the data and the store.

`state` is a stored job. `changes` writes to it, `batches` turns it into frames, and `status`
reports on it. `serving` uses those for readers, and `admin` for operators. Start with `state`.
"""
