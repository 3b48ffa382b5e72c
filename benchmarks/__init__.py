"""Speed, as ratios within one run. Start each from the repository's root with `python -m`."""
