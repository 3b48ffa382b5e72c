"""Noting the draws at which a streamed source gains files or another size of window.

Which files it had read by then is left to `ShardShuffle`, as that depends on their sizes.
"""

from collections.abc import Iterable, Iterator
from dataclasses import replace

from feedline_server.order.mixture_spec import Source
from feedline_server.order.sampler_state import SamplerState
from feedline_server.order.shard_shuffle import Revision


def set_streams_aside(state: SamplerState, names: Iterable[str]) -> SamplerState:
    """Keep those of some leaving sources whose past a swap back has to know."""
    leaving = {source.key: source for source in _streamed(state, names) if source.revisions}
    return replace(state, streams=state.streams | leaving)


def resume_streams(state: SamplerState, names: Iterable[str]) -> SamplerState:
    """Let some arriving sources go on where they were.

    What was appended stays, because a window that has begun holds it mixed with the rest.
    """
    arriving = [(past_of(state, source), source.window) for source in _streamed(state, names)]
    return _revised(state, arriving)


def note_appends(state: SamplerState, names: Iterable[str]) -> SamplerState:
    """Record that some sources have just gained a partition."""
    return _revised(state, [(source, source.window) for source in _streamed(state, names)])


def past_of(state: SamplerState, source: Source) -> Source:
    """Return a streamed source as it was when it last left the mixture, but for its limit."""
    left = state.streams.get(source.key)
    return replace(
        source, grown=left.grown if left else (), revisions=left.revisions if left else ()
    )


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
