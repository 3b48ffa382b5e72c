"""Noting the draws at which a streamed source gains files or another size of window.

Which files it had read by then is left to `ShardShuffle`, as that depends on their sizes.
"""

from collections.abc import Iterable, Iterator
from dataclasses import replace

from feedline_server.order.mixture_spec import Source
from feedline_server.order.sampler_state import SamplerState
from feedline_server.order.shard_shuffle import Revision


def resume_streams(state: SamplerState, names: Iterable[str]) -> SamplerState:
    """Let some arriving sources go on where they were, with the window that they now have."""
    return _revised(state, [(state.roster.resumed(s), s.window) for s in _streamed(state, names)])


def note_appends(state: SamplerState, names: Iterable[str]) -> SamplerState:
    """Record that some sources have just gained a partition."""
    return _revised(state, [(source, source.window) for source in _streamed(state, names)])


def _streamed(state: SamplerState, names: Iterable[str]) -> Iterator[Source]:
    return (s for s in map(state.roster.sources.get, names) if s and s.is_streamed)


def _revised(state: SamplerState, windows: Iterable[tuple[Source, int]]) -> SamplerState:
    sources = dict(state.roster.sources)
    for source, window in windows:
        draw, revisions = sum(state.drawn.get(source.key, ())), source.revisions or (Revision(),)
        now = Revision(draw, len(source.partitions), window, source.max_epochs)
        is_same = (revisions[-1].partitions, revisions[-1].window) == (now.partitions, window)
        revisions = source.revisions if is_same else (*(revisions if draw else ()), now)
        sources[source.name] = replace(source, revisions=revisions)
    return replace(state, roster=replace(state.roster, sources=sources))
