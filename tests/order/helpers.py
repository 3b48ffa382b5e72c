"""Short ways to write timelines."""

from feedline_server.order import Change, Roster, Rules, Source, Timeline


def source(name, size, max_epochs=None, fingerprint="data"):
    return Source(name, fingerprint, size if isinstance(size, tuple) else (size,), max_epochs)


def change(step, **effects):
    return Change(step, repr((step, effects)), **effects)


def timeline(sources, weights=None, changes=(), rows=1, memo=None, **rules):
    weights = weights or [1] * len(sources)
    roster = Roster(
        {s.name: s for s in sources},
        {s.name: float(w) for s, w in zip(sources, weights, strict=True)},
    )
    rules = Rules(rows if isinstance(rows, tuple) else (rows,), **rules)
    return Timeline(rules, roster, memo).with_changes(list(changes))


def batches(line, stop, start=0, rank=0, world_size=1):
    """Each step's (source, sample) pairs, up to the job's end."""
    found, step = [], start
    while step < stop and not (stage := line.stage_at(step)).ended:
        steps = range(step, min(stop, line.steady_until(step)))
        draws = stage.draws(steps, rank, world_size)
        names = [stage.sources[member].name for member in draws.source]
        pairs = zip(names, draws.sample.tolist(), strict=True)
        found += [[next(pairs) for _ in range(rows)] for rows in draws.rows]
        step = steps.stop
    return found


def given_by(name, steps):
    return [sample for batch in steps for owner, sample in batch if owner == name]
