from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class Position(_message.Message):
    __slots__ = ("step", "identity", "history")
    STEP_FIELD_NUMBER: _ClassVar[int]
    IDENTITY_FIELD_NUMBER: _ClassVar[int]
    HISTORY_FIELD_NUMBER: _ClassVar[int]
    step: int
    identity: str
    history: str
    def __init__(self, step: _Optional[int] = ..., identity: _Optional[str] = ..., history: _Optional[str] = ...) -> None: ...

class Open(_message.Message):
    __slots__ = ("job", "reader", "rank", "world_size", "start", "generation", "left_generation", "observe", "fields", "prefetch_bytes", "progress", "evaluate", "sources", "features", "limits", "direct")
    JOB_FIELD_NUMBER: _ClassVar[int]
    READER_FIELD_NUMBER: _ClassVar[int]
    RANK_FIELD_NUMBER: _ClassVar[int]
    WORLD_SIZE_FIELD_NUMBER: _ClassVar[int]
    START_FIELD_NUMBER: _ClassVar[int]
    GENERATION_FIELD_NUMBER: _ClassVar[int]
    LEFT_GENERATION_FIELD_NUMBER: _ClassVar[int]
    OBSERVE_FIELD_NUMBER: _ClassVar[int]
    FIELDS_FIELD_NUMBER: _ClassVar[int]
    PREFETCH_BYTES_FIELD_NUMBER: _ClassVar[int]
    PROGRESS_FIELD_NUMBER: _ClassVar[int]
    EVALUATE_FIELD_NUMBER: _ClassVar[int]
    SOURCES_FIELD_NUMBER: _ClassVar[int]
    FEATURES_FIELD_NUMBER: _ClassVar[int]
    LIMITS_FIELD_NUMBER: _ClassVar[int]
    DIRECT_FIELD_NUMBER: _ClassVar[int]
    job: str
    reader: str
    rank: int
    world_size: int
    start: Position
    generation: int
    left_generation: int
    observe: bool
    fields: Names
    prefetch_bytes: int
    progress: Progress
    evaluate: bool
    sources: Names
    features: _containers.RepeatedScalarFieldContainer[str]
    limits: ShapeLimits
    direct: Direct
    def __init__(self, job: _Optional[str] = ..., reader: _Optional[str] = ..., rank: _Optional[int] = ..., world_size: _Optional[int] = ..., start: _Optional[_Union[Position, _Mapping]] = ..., generation: _Optional[int] = ..., left_generation: _Optional[int] = ..., observe: bool = ..., fields: _Optional[_Union[Names, _Mapping]] = ..., prefetch_bytes: _Optional[int] = ..., progress: _Optional[_Union[Progress, _Mapping]] = ..., evaluate: bool = ..., sources: _Optional[_Union[Names, _Mapping]] = ..., features: _Optional[_Iterable[str]] = ..., limits: _Optional[_Union[ShapeLimits, _Mapping]] = ..., direct: _Optional[_Union[Direct, _Mapping]] = ...) -> None: ...

class Direct(_message.Message):
    __slots__ = ("machine", "cache")
    MACHINE_FIELD_NUMBER: _ClassVar[int]
    CACHE_FIELD_NUMBER: _ClassVar[int]
    machine: str
    cache: str
    def __init__(self, machine: _Optional[str] = ..., cache: _Optional[str] = ...) -> None: ...

class ShapeLimits(_message.Message):
    __slots__ = ("rows_multiple", "batch_size", "seq_len", "reason")
    ROWS_MULTIPLE_FIELD_NUMBER: _ClassVar[int]
    BATCH_SIZE_FIELD_NUMBER: _ClassVar[int]
    SEQ_LEN_FIELD_NUMBER: _ClassVar[int]
    REASON_FIELD_NUMBER: _ClassVar[int]
    rows_multiple: int
    batch_size: int
    seq_len: int
    reason: str
    def __init__(self, rows_multiple: _Optional[int] = ..., batch_size: _Optional[int] = ..., seq_len: _Optional[int] = ..., reason: _Optional[str] = ...) -> None: ...

class Names(_message.Message):
    __slots__ = ("names",)
    NAMES_FIELD_NUMBER: _ClassVar[int]
    names: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, names: _Optional[_Iterable[str]] = ...) -> None: ...

class Progress(_message.Message):
    __slots__ = ("finished", "handed", "waited", "skip_labelled", "steps_ahead", "busy")
    FINISHED_FIELD_NUMBER: _ClassVar[int]
    HANDED_FIELD_NUMBER: _ClassVar[int]
    WAITED_FIELD_NUMBER: _ClassVar[int]
    SKIP_LABELLED_FIELD_NUMBER: _ClassVar[int]
    STEPS_AHEAD_FIELD_NUMBER: _ClassVar[int]
    BUSY_FIELD_NUMBER: _ClassVar[int]
    finished: int
    handed: int
    waited: float
    skip_labelled: bool
    steps_ahead: int
    busy: float
    def __init__(self, finished: _Optional[int] = ..., handed: _Optional[int] = ..., waited: _Optional[float] = ..., skip_labelled: bool = ..., steps_ahead: _Optional[int] = ..., busy: _Optional[float] = ...) -> None: ...

class ReadRequest(_message.Message):
    __slots__ = ("open", "progress")
    OPEN_FIELD_NUMBER: _ClassVar[int]
    PROGRESS_FIELD_NUMBER: _ClassVar[int]
    open: Open
    progress: Progress
    def __init__(self, open: _Optional[_Union[Open, _Mapping]] = ..., progress: _Optional[_Union[Progress, _Mapping]] = ...) -> None: ...

class ReadReply(_message.Message):
    __slots__ = ("waiting", "opened", "frame", "end", "warnings", "aligned", "payload")
    WAITING_FIELD_NUMBER: _ClassVar[int]
    OPENED_FIELD_NUMBER: _ClassVar[int]
    FRAME_FIELD_NUMBER: _ClassVar[int]
    END_FIELD_NUMBER: _ClassVar[int]
    WARNINGS_FIELD_NUMBER: _ClassVar[int]
    ALIGNED_FIELD_NUMBER: _ClassVar[int]
    PAYLOAD_FIELD_NUMBER: _ClassVar[int]
    waiting: Waiting
    opened: Opened
    frame: Frame
    end: End
    warnings: Warnings
    aligned: bool
    payload: bytes
    def __init__(self, waiting: _Optional[_Union[Waiting, _Mapping]] = ..., opened: _Optional[_Union[Opened, _Mapping]] = ..., frame: _Optional[_Union[Frame, _Mapping]] = ..., end: _Optional[_Union[End, _Mapping]] = ..., warnings: _Optional[_Union[Warnings, _Mapping]] = ..., aligned: bool = ..., payload: _Optional[bytes] = ...) -> None: ...

class Waiting(_message.Message):
    __slots__ = ("reason",)
    REASON_FIELD_NUMBER: _ClassVar[int]
    reason: str
    def __init__(self, reason: _Optional[str] = ...) -> None: ...

class Warnings(_message.Message):
    __slots__ = ("sentences",)
    SENTENCES_FIELD_NUMBER: _ClassVar[int]
    sentences: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, sentences: _Optional[_Iterable[str]] = ...) -> None: ...

class Opened(_message.Message):
    __slots__ = ("step", "generation", "identity", "history", "epoch", "fields", "batch_sizes", "end", "sources", "vocabulary", "mode", "shapes", "fixed_epochs")
    class SourcesEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: SourceState
        def __init__(self, key: _Optional[str] = ..., value: _Optional[_Union[SourceState, _Mapping]] = ...) -> None: ...
    STEP_FIELD_NUMBER: _ClassVar[int]
    GENERATION_FIELD_NUMBER: _ClassVar[int]
    IDENTITY_FIELD_NUMBER: _ClassVar[int]
    HISTORY_FIELD_NUMBER: _ClassVar[int]
    EPOCH_FIELD_NUMBER: _ClassVar[int]
    FIELDS_FIELD_NUMBER: _ClassVar[int]
    BATCH_SIZES_FIELD_NUMBER: _ClassVar[int]
    END_FIELD_NUMBER: _ClassVar[int]
    SOURCES_FIELD_NUMBER: _ClassVar[int]
    VOCABULARY_FIELD_NUMBER: _ClassVar[int]
    MODE_FIELD_NUMBER: _ClassVar[int]
    SHAPES_FIELD_NUMBER: _ClassVar[int]
    FIXED_EPOCHS_FIELD_NUMBER: _ClassVar[int]
    step: int
    generation: int
    identity: str
    history: str
    epoch: Epoch
    fields: _containers.RepeatedScalarFieldContainer[str]
    batch_sizes: _containers.RepeatedScalarFieldContainer[int]
    end: int
    sources: _containers.MessageMap[str, SourceState]
    vocabulary: str
    mode: str
    shapes: _containers.RepeatedCompositeFieldContainer[Shape]
    fixed_epochs: bool
    def __init__(self, step: _Optional[int] = ..., generation: _Optional[int] = ..., identity: _Optional[str] = ..., history: _Optional[str] = ..., epoch: _Optional[_Union[Epoch, _Mapping]] = ..., fields: _Optional[_Iterable[str]] = ..., batch_sizes: _Optional[_Iterable[int]] = ..., end: _Optional[int] = ..., sources: _Optional[_Mapping[str, SourceState]] = ..., vocabulary: _Optional[str] = ..., mode: _Optional[str] = ..., shapes: _Optional[_Iterable[_Union[Shape, _Mapping]]] = ..., fixed_epochs: bool = ...) -> None: ...

class Shape(_message.Message):
    __slots__ = ("step", "batch_sizes", "seq_len")
    STEP_FIELD_NUMBER: _ClassVar[int]
    BATCH_SIZES_FIELD_NUMBER: _ClassVar[int]
    SEQ_LEN_FIELD_NUMBER: _ClassVar[int]
    step: int
    batch_sizes: _containers.RepeatedScalarFieldContainer[int]
    seq_len: int
    def __init__(self, step: _Optional[int] = ..., batch_sizes: _Optional[_Iterable[int]] = ..., seq_len: _Optional[int] = ...) -> None: ...

class SourceState(_message.Message):
    __slots__ = ("share", "epochs")
    SHARE_FIELD_NUMBER: _ClassVar[int]
    EPOCHS_FIELD_NUMBER: _ClassVar[int]
    share: float
    epochs: float
    def __init__(self, share: _Optional[float] = ..., epochs: _Optional[float] = ...) -> None: ...

class Epoch(_message.Message):
    __slots__ = ("number", "start", "length")
    NUMBER_FIELD_NUMBER: _ClassVar[int]
    START_FIELD_NUMBER: _ClassVar[int]
    LENGTH_FIELD_NUMBER: _ClassVar[int]
    number: int
    start: int
    length: int
    def __init__(self, number: _Optional[int] = ..., start: _Optional[int] = ..., length: _Optional[int] = ...) -> None: ...

class Frame(_message.Message):
    __slots__ = ("first_step", "rows", "history", "epoch", "source_names", "sources", "labelled", "grid", "columns_offset", "valid", "seed", "skipped_labelled", "places")
    FIRST_STEP_FIELD_NUMBER: _ClassVar[int]
    ROWS_FIELD_NUMBER: _ClassVar[int]
    HISTORY_FIELD_NUMBER: _ClassVar[int]
    EPOCH_FIELD_NUMBER: _ClassVar[int]
    SOURCE_NAMES_FIELD_NUMBER: _ClassVar[int]
    SOURCES_FIELD_NUMBER: _ClassVar[int]
    LABELLED_FIELD_NUMBER: _ClassVar[int]
    GRID_FIELD_NUMBER: _ClassVar[int]
    COLUMNS_OFFSET_FIELD_NUMBER: _ClassVar[int]
    VALID_FIELD_NUMBER: _ClassVar[int]
    SEED_FIELD_NUMBER: _ClassVar[int]
    SKIPPED_LABELLED_FIELD_NUMBER: _ClassVar[int]
    PLACES_FIELD_NUMBER: _ClassVar[int]
    first_step: int
    rows: _containers.RepeatedScalarFieldContainer[int]
    history: str
    epoch: Epoch
    source_names: _containers.RepeatedScalarFieldContainer[str]
    sources: bytes
    labelled: _containers.RepeatedScalarFieldContainer[int]
    grid: Grid
    columns_offset: int
    valid: bytes
    seed: int
    skipped_labelled: bool
    places: Places
    def __init__(self, first_step: _Optional[int] = ..., rows: _Optional[_Iterable[int]] = ..., history: _Optional[str] = ..., epoch: _Optional[_Union[Epoch, _Mapping]] = ..., source_names: _Optional[_Iterable[str]] = ..., sources: _Optional[bytes] = ..., labelled: _Optional[_Iterable[int]] = ..., grid: _Optional[_Union[Grid, _Mapping]] = ..., columns_offset: _Optional[int] = ..., valid: _Optional[bytes] = ..., seed: _Optional[int] = ..., skipped_labelled: bool = ..., places: _Optional[_Union[Places, _Mapping]] = ...) -> None: ...

class Places(_message.Message):
    __slots__ = ("files", "slices")
    class File(_message.Message):
        __slots__ = ("path", "size", "mtime_ns")
        PATH_FIELD_NUMBER: _ClassVar[int]
        SIZE_FIELD_NUMBER: _ClassVar[int]
        MTIME_NS_FIELD_NUMBER: _ClassVar[int]
        path: bytes
        size: int
        mtime_ns: int
        def __init__(self, path: _Optional[bytes] = ..., size: _Optional[int] = ..., mtime_ns: _Optional[int] = ...) -> None: ...
    FILES_FIELD_NUMBER: _ClassVar[int]
    SLICES_FIELD_NUMBER: _ClassVar[int]
    files: _containers.RepeatedCompositeFieldContainer[Places.File]
    slices: bytes
    def __init__(self, files: _Optional[_Iterable[_Union[Places.File, _Mapping]]] = ..., slices: _Optional[bytes] = ...) -> None: ...

class Grid(_message.Message):
    __slots__ = ("id_bytes", "widths", "lengths", "pieces", "masked", "capacity", "pad_id")
    ID_BYTES_FIELD_NUMBER: _ClassVar[int]
    WIDTHS_FIELD_NUMBER: _ClassVar[int]
    LENGTHS_FIELD_NUMBER: _ClassVar[int]
    PIECES_FIELD_NUMBER: _ClassVar[int]
    MASKED_FIELD_NUMBER: _ClassVar[int]
    CAPACITY_FIELD_NUMBER: _ClassVar[int]
    PAD_ID_FIELD_NUMBER: _ClassVar[int]
    id_bytes: int
    widths: _containers.RepeatedScalarFieldContainer[int]
    lengths: bytes
    pieces: bytes
    masked: bool
    capacity: int
    pad_id: int
    def __init__(self, id_bytes: _Optional[int] = ..., widths: _Optional[_Iterable[int]] = ..., lengths: _Optional[bytes] = ..., pieces: _Optional[bytes] = ..., masked: bool = ..., capacity: _Optional[int] = ..., pad_id: _Optional[int] = ...) -> None: ...

class End(_message.Message):
    __slots__ = ("step",)
    STEP_FIELD_NUMBER: _ClassVar[int]
    step: int
    def __init__(self, step: _Optional[int] = ...) -> None: ...

class Load(_message.Message):
    __slots__ = ("readers", "full")
    READERS_FIELD_NUMBER: _ClassVar[int]
    FULL_FIELD_NUMBER: _ClassVar[int]
    readers: int
    full: bool
    def __init__(self, readers: _Optional[int] = ..., full: bool = ...) -> None: ...

class LeaveRequest(_message.Message):
    __slots__ = ("job", "reader", "generation", "progress", "position", "rank")
    JOB_FIELD_NUMBER: _ClassVar[int]
    READER_FIELD_NUMBER: _ClassVar[int]
    GENERATION_FIELD_NUMBER: _ClassVar[int]
    PROGRESS_FIELD_NUMBER: _ClassVar[int]
    POSITION_FIELD_NUMBER: _ClassVar[int]
    RANK_FIELD_NUMBER: _ClassVar[int]
    job: str
    reader: str
    generation: int
    progress: Progress
    position: Position
    rank: int
    def __init__(self, job: _Optional[str] = ..., reader: _Optional[str] = ..., generation: _Optional[int] = ..., progress: _Optional[_Union[Progress, _Mapping]] = ..., position: _Optional[_Union[Position, _Mapping]] = ..., rank: _Optional[int] = ...) -> None: ...

class LeaveReply(_message.Message):
    __slots__ = ("warnings",)
    WARNINGS_FIELD_NUMBER: _ClassVar[int]
    warnings: Warnings
    def __init__(self, warnings: _Optional[_Union[Warnings, _Mapping]] = ...) -> None: ...

class ChangeRequest(_message.Message):
    __slots__ = ("job", "reader", "generation", "position", "call", "change", "partial")
    JOB_FIELD_NUMBER: _ClassVar[int]
    READER_FIELD_NUMBER: _ClassVar[int]
    GENERATION_FIELD_NUMBER: _ClassVar[int]
    POSITION_FIELD_NUMBER: _ClassVar[int]
    CALL_FIELD_NUMBER: _ClassVar[int]
    CHANGE_FIELD_NUMBER: _ClassVar[int]
    PARTIAL_FIELD_NUMBER: _ClassVar[int]
    job: str
    reader: str
    generation: int
    position: Position
    call: int
    change: str
    partial: bool
    def __init__(self, job: _Optional[str] = ..., reader: _Optional[str] = ..., generation: _Optional[int] = ..., position: _Optional[_Union[Position, _Mapping]] = ..., call: _Optional[int] = ..., change: _Optional[str] = ..., partial: bool = ...) -> None: ...

class ChangeReply(_message.Message):
    __slots__ = ("waiting", "answer")
    WAITING_FIELD_NUMBER: _ClassVar[int]
    ANSWER_FIELD_NUMBER: _ClassVar[int]
    waiting: Waiting
    answer: str
    def __init__(self, waiting: _Optional[_Union[Waiting, _Mapping]] = ..., answer: _Optional[str] = ...) -> None: ...
