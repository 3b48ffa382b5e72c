"""A server inside the program that trains: for notebooks and scripts on one machine.

`background.py` runs it in a thread, as `embedded`. `single_job.py` builds on that for
`feedline.load`, with data from memory (`tables.py`) and a store that ends with it (`temporary.py`),
so that its checkpoints have to hold its changes (`saved_changes.py`).
"""

from feedline_server.embedding.background import embedded

__all__ = ["embedded"]
