"""Checks of a job's spec and sources that read no data."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress

from feedline_server.data import PathResolver
from feedline_server.data.tokenization.tokenizer import BYTES
from feedline_server.errors import Denied, Invalid, ServerError, as_request_error
from feedline_server.jobs.state.journal import Journal
from feedline_server.jobs.state.weights import WeightResolver
from feedline_server.limits import check_step_tokens
from feedline_server.spec.job import ChangeSpec, JobSpec
from feedline_server.spec.source import SourceSpec


def check_spec(spec: JobSpec, resolver: PathResolver) -> None:
    """Refuse what can be seen to be wrong without reading any data."""
    check_sources(spec, spec.sources, resolver)
    if spec.tokenizer and spec.tokenizer != BYTES:
        with naming_field("tokenizer"):
            resolver.tokenizer(spec.tokenizer)
    resolver.chat_settings(spec)
    names = dict.fromkeys(spec.sources, 1)
    weight_resolver = (
        None if any(s.expand for s in spec.sources.values()) else WeightResolver(names, names)
    )
    sources, rows, seq_len = dict(spec.sources), spec.batch_size or 0, spec.seq_len or 0
    for index, change in schedule_by_step(spec):
        with naming_field(f"schedule.{index}"):
            _check_change(spec, change, sources, resolver)
            sources |= change.new_data
            rows, seq_len = change.batch_size or rows, change.seq_len or seq_len
            check_step_tokens(rows * seq_len, change.step or 0)
            weight_resolver = weight_resolver and weight_resolver.check_before_preparing(
                change, partial=True
            )


def check_change(journal: Journal, change: ChangeSpec, resolver: PathResolver, step: int) -> None:
    """The same for a change to a stored job, that is to land at a step."""
    sources = {}
    coming = {name for queued in journal.queue for name in queued.request.get("sources", ())}
    for name in change.append.keys() - coming:
        with suppress(KeyError):  # The name is checked with the weights.
            sources[name] = journal.source_spec(name, step)[0]
    _check_change(journal.spec, change, sources, resolver)


def _check_change(
    job: JobSpec, change: ChangeSpec, sources: Mapping[str, SourceSpec], resolver: PathResolver
) -> None:
    job.check_reshaping(change)
    check_sources(job, change.new_data, resolver)
    for name in change.append.keys() & sources.keys():
        with naming_field(f"append.{name}"):
            listed = sources[name].with_path(change.append[name])
            resolver.check(
                listed.model_copy(update=dict.fromkeys(("eval_path", "eval_split", "where")))
            )


def check_sources(job: JobSpec, sources: Mapping[str, SourceSpec], resolver: PathResolver) -> None:
    """Refuse sources that do not suit the job, or whose paths are not allowed or match nothing."""
    job.check_streaming(sources)
    for name, source in sources.items():
        with naming_field(f"sources.{name}"):
            resolver.check(source)


def schedule_by_step(spec: JobSpec) -> list[tuple[int, ChangeSpec]]:
    return sorted(enumerate(spec.schedule), key=lambda item: item[1].step or 0)


@contextmanager
def naming_field(field: str) -> Iterator[None]:
    """Name the field that an error is about."""
    try:
        yield
    except ServerError as error:
        kind = Denied if isinstance(as_request_error(error), Denied) else Invalid
        raise kind(f"{field}: {error}") from None
