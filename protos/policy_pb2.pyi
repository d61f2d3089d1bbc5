from google.protobuf.internal import containers as _containers
from google.protobuf.internal import enum_type_wrapper as _enum_type_wrapper
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class DataType(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    DATA_TYPE_UNSPECIFIED: _ClassVar[DataType]
    DATA_TYPE_FLOAT32: _ClassVar[DataType]
    DATA_TYPE_FLOAT64: _ClassVar[DataType]
    DATA_TYPE_FLOAT16: _ClassVar[DataType]
    DATA_TYPE_INT8: _ClassVar[DataType]
    DATA_TYPE_INT16: _ClassVar[DataType]
    DATA_TYPE_INT32: _ClassVar[DataType]
    DATA_TYPE_INT64: _ClassVar[DataType]
    DATA_TYPE_UINT8: _ClassVar[DataType]
    DATA_TYPE_UINT16: _ClassVar[DataType]
    DATA_TYPE_UINT32: _ClassVar[DataType]
    DATA_TYPE_UINT64: _ClassVar[DataType]
    DATA_TYPE_BOOL: _ClassVar[DataType]
    DATA_TYPE_BYTES: _ClassVar[DataType]

class ErrorKind(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    ERROR_KIND_UNSPECIFIED: _ClassVar[ErrorKind]
    ERROR_KIND_INVALID_INPUT: _ClassVar[ErrorKind]
    ERROR_KIND_UNSUPPORTED: _ClassVar[ErrorKind]
    ERROR_KIND_UNKNOWN_MODEL: _ClassVar[ErrorKind]
    ERROR_KIND_EPISODE_LOST: _ClassVar[ErrorKind]
    ERROR_KIND_ROUTE_LOST: _ClassVar[ErrorKind]
    ERROR_KIND_TOO_LARGE: _ClassVar[ErrorKind]
    ERROR_KIND_OVERLOADED: _ClassVar[ErrorKind]
    ERROR_KIND_DEADLINE_EXCEEDED: _ClassVar[ErrorKind]
    ERROR_KIND_BROKEN_REPLY: _ClassVar[ErrorKind]
    ERROR_KIND_BACKEND_FAILED: _ClassVar[ErrorKind]
    ERROR_KIND_UNAUTHENTICATED: _ClassVar[ErrorKind]
DATA_TYPE_UNSPECIFIED: DataType
DATA_TYPE_FLOAT32: DataType
DATA_TYPE_FLOAT64: DataType
DATA_TYPE_FLOAT16: DataType
DATA_TYPE_INT8: DataType
DATA_TYPE_INT16: DataType
DATA_TYPE_INT32: DataType
DATA_TYPE_INT64: DataType
DATA_TYPE_UINT8: DataType
DATA_TYPE_UINT16: DataType
DATA_TYPE_UINT32: DataType
DATA_TYPE_UINT64: DataType
DATA_TYPE_BOOL: DataType
DATA_TYPE_BYTES: DataType
ERROR_KIND_UNSPECIFIED: ErrorKind
ERROR_KIND_INVALID_INPUT: ErrorKind
ERROR_KIND_UNSUPPORTED: ErrorKind
ERROR_KIND_UNKNOWN_MODEL: ErrorKind
ERROR_KIND_EPISODE_LOST: ErrorKind
ERROR_KIND_ROUTE_LOST: ErrorKind
ERROR_KIND_TOO_LARGE: ErrorKind
ERROR_KIND_OVERLOADED: ErrorKind
ERROR_KIND_DEADLINE_EXCEEDED: ErrorKind
ERROR_KIND_BROKEN_REPLY: ErrorKind
ERROR_KIND_BACKEND_FAILED: ErrorKind
ERROR_KIND_UNAUTHENTICATED: ErrorKind

class Tensor(_message.Message):
    __slots__ = ("name", "dtype", "shape", "data", "items", "shared_offset")
    NAME_FIELD_NUMBER: _ClassVar[int]
    DTYPE_FIELD_NUMBER: _ClassVar[int]
    SHAPE_FIELD_NUMBER: _ClassVar[int]
    DATA_FIELD_NUMBER: _ClassVar[int]
    ITEMS_FIELD_NUMBER: _ClassVar[int]
    SHARED_OFFSET_FIELD_NUMBER: _ClassVar[int]
    name: str
    dtype: DataType
    shape: _containers.RepeatedScalarFieldContainer[int]
    data: bytes
    items: _containers.RepeatedScalarFieldContainer[bytes]
    shared_offset: int
    def __init__(self, name: _Optional[str] = ..., dtype: _Optional[_Union[DataType, str]] = ..., shape: _Optional[_Iterable[int]] = ..., data: _Optional[bytes] = ..., items: _Optional[_Iterable[bytes]] = ..., shared_offset: _Optional[int] = ...) -> None: ...

class TensorSpec(_message.Message):
    __slots__ = ("name", "dtype", "shape", "low", "high", "optional", "history", "image", "squashed")
    NAME_FIELD_NUMBER: _ClassVar[int]
    DTYPE_FIELD_NUMBER: _ClassVar[int]
    SHAPE_FIELD_NUMBER: _ClassVar[int]
    LOW_FIELD_NUMBER: _ClassVar[int]
    HIGH_FIELD_NUMBER: _ClassVar[int]
    OPTIONAL_FIELD_NUMBER: _ClassVar[int]
    HISTORY_FIELD_NUMBER: _ClassVar[int]
    IMAGE_FIELD_NUMBER: _ClassVar[int]
    SQUASHED_FIELD_NUMBER: _ClassVar[int]
    name: str
    dtype: DataType
    shape: _containers.RepeatedScalarFieldContainer[int]
    low: _containers.RepeatedScalarFieldContainer[float]
    high: _containers.RepeatedScalarFieldContainer[float]
    optional: bool
    history: bool
    image: str
    squashed: bool
    def __init__(self, name: _Optional[str] = ..., dtype: _Optional[_Union[DataType, str]] = ..., shape: _Optional[_Iterable[int]] = ..., low: _Optional[_Iterable[float]] = ..., high: _Optional[_Iterable[float]] = ..., optional: bool = ..., history: bool = ..., image: _Optional[str] = ..., squashed: bool = ...) -> None: ...

class TensorSpecs(_message.Message):
    __slots__ = ("tensors",)
    TENSORS_FIELD_NUMBER: _ClassVar[int]
    tensors: _containers.RepeatedCompositeFieldContainer[TensorSpec]
    def __init__(self, tensors: _Optional[_Iterable[_Union[TensorSpec, _Mapping]]] = ...) -> None: ...

class ModelSpec(_message.Message):
    __slots__ = ("observations", "actions", "chunk", "horizon", "stateful", "recurrent", "reads_previous_action", "continuous", "seeded", "reproducible", "version", "findings_json", "ensemble", "history_rows")
    OBSERVATIONS_FIELD_NUMBER: _ClassVar[int]
    ACTIONS_FIELD_NUMBER: _ClassVar[int]
    CHUNK_FIELD_NUMBER: _ClassVar[int]
    HORIZON_FIELD_NUMBER: _ClassVar[int]
    STATEFUL_FIELD_NUMBER: _ClassVar[int]
    RECURRENT_FIELD_NUMBER: _ClassVar[int]
    READS_PREVIOUS_ACTION_FIELD_NUMBER: _ClassVar[int]
    CONTINUOUS_FIELD_NUMBER: _ClassVar[int]
    SEEDED_FIELD_NUMBER: _ClassVar[int]
    REPRODUCIBLE_FIELD_NUMBER: _ClassVar[int]
    VERSION_FIELD_NUMBER: _ClassVar[int]
    FINDINGS_JSON_FIELD_NUMBER: _ClassVar[int]
    ENSEMBLE_FIELD_NUMBER: _ClassVar[int]
    HISTORY_ROWS_FIELD_NUMBER: _ClassVar[int]
    observations: TensorSpecs
    actions: TensorSpecs
    chunk: int
    horizon: int
    stateful: bool
    recurrent: bool
    reads_previous_action: bool
    continuous: bool
    seeded: bool
    reproducible: bool
    version: str
    findings_json: str
    ensemble: float
    history_rows: int
    def __init__(self, observations: _Optional[_Union[TensorSpecs, _Mapping]] = ..., actions: _Optional[_Union[TensorSpecs, _Mapping]] = ..., chunk: _Optional[int] = ..., horizon: _Optional[int] = ..., stateful: bool = ..., recurrent: bool = ..., reads_previous_action: bool = ..., continuous: bool = ..., seeded: bool = ..., reproducible: bool = ..., version: _Optional[str] = ..., findings_json: _Optional[str] = ..., ensemble: _Optional[float] = ..., history_rows: _Optional[int] = ...) -> None: ...

class ListModelsRequest(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class ListModelsResponse(_message.Message):
    __slots__ = ("models",)
    MODELS_FIELD_NUMBER: _ClassVar[int]
    models: _containers.RepeatedCompositeFieldContainer[Model]
    def __init__(self, models: _Optional[_Iterable[_Union[Model, _Mapping]]] = ...) -> None: ...

class Model(_message.Message):
    __slots__ = ("alias", "spec", "version")
    ALIAS_FIELD_NUMBER: _ClassVar[int]
    SPEC_FIELD_NUMBER: _ClassVar[int]
    VERSION_FIELD_NUMBER: _ClassVar[int]
    alias: str
    spec: ModelSpec
    version: str
    def __init__(self, alias: _Optional[str] = ..., spec: _Optional[_Union[ModelSpec, _Mapping]] = ..., version: _Optional[str] = ...) -> None: ...

class LoadModelRequest(_message.Message):
    __slots__ = ("alias", "name", "replace")
    ALIAS_FIELD_NUMBER: _ClassVar[int]
    NAME_FIELD_NUMBER: _ClassVar[int]
    REPLACE_FIELD_NUMBER: _ClassVar[int]
    alias: str
    name: str
    replace: bool
    def __init__(self, alias: _Optional[str] = ..., name: _Optional[str] = ..., replace: bool = ...) -> None: ...

class LoadModelResponse(_message.Message):
    __slots__ = ("model", "finishing_episodes", "num_staying", "staying")
    MODEL_FIELD_NUMBER: _ClassVar[int]
    FINISHING_EPISODES_FIELD_NUMBER: _ClassVar[int]
    NUM_STAYING_FIELD_NUMBER: _ClassVar[int]
    STAYING_FIELD_NUMBER: _ClassVar[int]
    model: Model
    finishing_episodes: int
    num_staying: int
    staying: _containers.RepeatedCompositeFieldContainer[StayingRoute]
    def __init__(self, model: _Optional[_Union[Model, _Mapping]] = ..., finishing_episodes: _Optional[int] = ..., num_staying: _Optional[int] = ..., staying: _Optional[_Iterable[_Union[StayingRoute, _Mapping]]] = ...) -> None: ...

class StayingRoute(_message.Message):
    __slots__ = ("client", "version", "reason")
    CLIENT_FIELD_NUMBER: _ClassVar[int]
    VERSION_FIELD_NUMBER: _ClassVar[int]
    REASON_FIELD_NUMBER: _ClassVar[int]
    client: str
    version: str
    reason: str
    def __init__(self, client: _Optional[str] = ..., version: _Optional[str] = ..., reason: _Optional[str] = ...) -> None: ...

class UnloadModelRequest(_message.Message):
    __slots__ = ("alias",)
    ALIAS_FIELD_NUMBER: _ClassVar[int]
    alias: str
    def __init__(self, alias: _Optional[str] = ...) -> None: ...

class UnloadModelResponse(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class ResolveRequest(_message.Message):
    __slots__ = ("model", "observations", "actions", "horizon", "prefetch", "ensemble", "pin_version", "earlier_versions")
    MODEL_FIELD_NUMBER: _ClassVar[int]
    OBSERVATIONS_FIELD_NUMBER: _ClassVar[int]
    ACTIONS_FIELD_NUMBER: _ClassVar[int]
    HORIZON_FIELD_NUMBER: _ClassVar[int]
    PREFETCH_FIELD_NUMBER: _ClassVar[int]
    ENSEMBLE_FIELD_NUMBER: _ClassVar[int]
    PIN_VERSION_FIELD_NUMBER: _ClassVar[int]
    EARLIER_VERSIONS_FIELD_NUMBER: _ClassVar[int]
    model: str
    observations: TensorSpecs
    actions: TensorSpecs
    horizon: int
    prefetch: int
    ensemble: float
    pin_version: bool
    earlier_versions: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, model: _Optional[str] = ..., observations: _Optional[_Union[TensorSpecs, _Mapping]] = ..., actions: _Optional[_Union[TensorSpecs, _Mapping]] = ..., horizon: _Optional[int] = ..., prefetch: _Optional[int] = ..., ensemble: _Optional[float] = ..., pin_version: bool = ..., earlier_versions: _Optional[_Iterable[str]] = ...) -> None: ...

class ResolveResponse(_message.Message):
    __slots__ = ("route_id", "model", "spec", "wants_history", "local_socket", "unix_socket")
    ROUTE_ID_FIELD_NUMBER: _ClassVar[int]
    MODEL_FIELD_NUMBER: _ClassVar[int]
    SPEC_FIELD_NUMBER: _ClassVar[int]
    WANTS_HISTORY_FIELD_NUMBER: _ClassVar[int]
    LOCAL_SOCKET_FIELD_NUMBER: _ClassVar[int]
    UNIX_SOCKET_FIELD_NUMBER: _ClassVar[int]
    route_id: str
    model: str
    spec: ModelSpec
    wants_history: bool
    local_socket: LocalSocket
    unix_socket: UnixSocket
    def __init__(self, route_id: _Optional[str] = ..., model: _Optional[str] = ..., spec: _Optional[_Union[ModelSpec, _Mapping]] = ..., wants_history: bool = ..., local_socket: _Optional[_Union[LocalSocket, _Mapping]] = ..., unix_socket: _Optional[_Union[UnixSocket, _Mapping]] = ...) -> None: ...

class UnixSocket(_message.Message):
    __slots__ = ("name", "shared_name", "token", "max_message_bytes", "port")
    NAME_FIELD_NUMBER: _ClassVar[int]
    SHARED_NAME_FIELD_NUMBER: _ClassVar[int]
    TOKEN_FIELD_NUMBER: _ClassVar[int]
    MAX_MESSAGE_BYTES_FIELD_NUMBER: _ClassVar[int]
    PORT_FIELD_NUMBER: _ClassVar[int]
    name: str
    shared_name: str
    token: str
    max_message_bytes: int
    port: int
    def __init__(self, name: _Optional[str] = ..., shared_name: _Optional[str] = ..., token: _Optional[str] = ..., max_message_bytes: _Optional[int] = ..., port: _Optional[int] = ...) -> None: ...

class LocalSocket(_message.Message):
    __slots__ = ("name", "key", "max_message_bytes", "port")
    NAME_FIELD_NUMBER: _ClassVar[int]
    KEY_FIELD_NUMBER: _ClassVar[int]
    MAX_MESSAGE_BYTES_FIELD_NUMBER: _ClassVar[int]
    PORT_FIELD_NUMBER: _ClassVar[int]
    name: str
    key: bytes
    max_message_bytes: int
    port: int
    def __init__(self, name: _Optional[str] = ..., key: _Optional[bytes] = ..., max_message_bytes: _Optional[int] = ..., port: _Optional[int] = ...) -> None: ...

class PredictRequest(_message.Message):
    __slots__ = ("route_id", "episode_ids", "steps", "observations", "seeds", "played", "history")
    ROUTE_ID_FIELD_NUMBER: _ClassVar[int]
    EPISODE_IDS_FIELD_NUMBER: _ClassVar[int]
    STEPS_FIELD_NUMBER: _ClassVar[int]
    OBSERVATIONS_FIELD_NUMBER: _ClassVar[int]
    SEEDS_FIELD_NUMBER: _ClassVar[int]
    PLAYED_FIELD_NUMBER: _ClassVar[int]
    HISTORY_FIELD_NUMBER: _ClassVar[int]
    route_id: str
    episode_ids: bytes
    steps: bytes
    observations: _containers.RepeatedCompositeFieldContainer[Tensor]
    seeds: bytes
    played: bytes
    history: History
    def __init__(self, route_id: _Optional[str] = ..., episode_ids: _Optional[bytes] = ..., steps: _Optional[bytes] = ..., observations: _Optional[_Iterable[_Union[Tensor, _Mapping]]] = ..., seeds: _Optional[bytes] = ..., played: _Optional[bytes] = ..., history: _Optional[_Union[History, _Mapping]] = ...) -> None: ...

class History(_message.Message):
    __slots__ = ("counts", "steps", "observations", "played")
    COUNTS_FIELD_NUMBER: _ClassVar[int]
    STEPS_FIELD_NUMBER: _ClassVar[int]
    OBSERVATIONS_FIELD_NUMBER: _ClassVar[int]
    PLAYED_FIELD_NUMBER: _ClassVar[int]
    counts: bytes
    steps: bytes
    observations: _containers.RepeatedCompositeFieldContainer[Tensor]
    played: bytes
    def __init__(self, counts: _Optional[bytes] = ..., steps: _Optional[bytes] = ..., observations: _Optional[_Iterable[_Union[Tensor, _Mapping]]] = ..., played: _Optional[bytes] = ...) -> None: ...

class PredictResponse(_message.Message):
    __slots__ = ("actions", "faults", "versions", "usage", "timing")
    ACTIONS_FIELD_NUMBER: _ClassVar[int]
    FAULTS_FIELD_NUMBER: _ClassVar[int]
    VERSIONS_FIELD_NUMBER: _ClassVar[int]
    USAGE_FIELD_NUMBER: _ClassVar[int]
    TIMING_FIELD_NUMBER: _ClassVar[int]
    actions: _containers.RepeatedCompositeFieldContainer[Tensor]
    faults: _containers.RepeatedCompositeFieldContainer[RowFault]
    versions: _containers.RepeatedScalarFieldContainer[str]
    usage: Usage
    timing: Timing
    def __init__(self, actions: _Optional[_Iterable[_Union[Tensor, _Mapping]]] = ..., faults: _Optional[_Iterable[_Union[RowFault, _Mapping]]] = ..., versions: _Optional[_Iterable[str]] = ..., usage: _Optional[_Union[Usage, _Mapping]] = ..., timing: _Optional[_Union[Timing, _Mapping]] = ...) -> None: ...

class Usage(_message.Message):
    __slots__ = ("rows", "frames", "input_tokens", "output_tokens", "tokens_estimated", "cached_tokens")
    ROWS_FIELD_NUMBER: _ClassVar[int]
    FRAMES_FIELD_NUMBER: _ClassVar[int]
    INPUT_TOKENS_FIELD_NUMBER: _ClassVar[int]
    OUTPUT_TOKENS_FIELD_NUMBER: _ClassVar[int]
    TOKENS_ESTIMATED_FIELD_NUMBER: _ClassVar[int]
    CACHED_TOKENS_FIELD_NUMBER: _ClassVar[int]
    rows: int
    frames: int
    input_tokens: int
    output_tokens: int
    tokens_estimated: bool
    cached_tokens: int
    def __init__(self, rows: _Optional[int] = ..., frames: _Optional[int] = ..., input_tokens: _Optional[int] = ..., output_tokens: _Optional[int] = ..., tokens_estimated: bool = ..., cached_tokens: _Optional[int] = ...) -> None: ...

class Timing(_message.Message):
    __slots__ = ("queue_s", "adapt_s", "forward_s", "batch_rows")
    QUEUE_S_FIELD_NUMBER: _ClassVar[int]
    ADAPT_S_FIELD_NUMBER: _ClassVar[int]
    FORWARD_S_FIELD_NUMBER: _ClassVar[int]
    BATCH_ROWS_FIELD_NUMBER: _ClassVar[int]
    queue_s: float
    adapt_s: float
    forward_s: float
    batch_rows: int
    def __init__(self, queue_s: _Optional[float] = ..., adapt_s: _Optional[float] = ..., forward_s: _Optional[float] = ..., batch_rows: _Optional[int] = ...) -> None: ...

class RowFault(_message.Message):
    __slots__ = ("row", "error")
    ROW_FIELD_NUMBER: _ClassVar[int]
    ERROR_FIELD_NUMBER: _ClassVar[int]
    row: int
    error: Error
    def __init__(self, row: _Optional[int] = ..., error: _Optional[_Union[Error, _Mapping]] = ...) -> None: ...

class PredictStreamRequest(_message.Message):
    __slots__ = ("requests", "timeout_ms")
    REQUESTS_FIELD_NUMBER: _ClassVar[int]
    TIMEOUT_MS_FIELD_NUMBER: _ClassVar[int]
    requests: _containers.RepeatedCompositeFieldContainer[PredictRequest]
    timeout_ms: int
    def __init__(self, requests: _Optional[_Iterable[_Union[PredictRequest, _Mapping]]] = ..., timeout_ms: _Optional[int] = ...) -> None: ...

class PredictStreamResponse(_message.Message):
    __slots__ = ("results",)
    RESULTS_FIELD_NUMBER: _ClassVar[int]
    results: _containers.RepeatedCompositeFieldContainer[PredictResult]
    def __init__(self, results: _Optional[_Iterable[_Union[PredictResult, _Mapping]]] = ...) -> None: ...

class PredictResult(_message.Message):
    __slots__ = ("prediction", "error")
    PREDICTION_FIELD_NUMBER: _ClassVar[int]
    ERROR_FIELD_NUMBER: _ClassVar[int]
    prediction: PredictResponse
    error: Error
    def __init__(self, prediction: _Optional[_Union[PredictResponse, _Mapping]] = ..., error: _Optional[_Union[Error, _Mapping]] = ...) -> None: ...

class ResetRequest(_message.Message):
    __slots__ = ("route_id", "episode_ids")
    ROUTE_ID_FIELD_NUMBER: _ClassVar[int]
    EPISODE_IDS_FIELD_NUMBER: _ClassVar[int]
    route_id: str
    episode_ids: bytes
    def __init__(self, route_id: _Optional[str] = ..., episode_ids: _Optional[bytes] = ...) -> None: ...

class ResetResponse(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class ReleaseRequest(_message.Message):
    __slots__ = ("route_id",)
    ROUTE_ID_FIELD_NUMBER: _ClassVar[int]
    route_id: str
    def __init__(self, route_id: _Optional[str] = ...) -> None: ...

class ReleaseResponse(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class Error(_message.Message):
    __slots__ = ("kind", "message", "retry_after_ms")
    KIND_FIELD_NUMBER: _ClassVar[int]
    MESSAGE_FIELD_NUMBER: _ClassVar[int]
    RETRY_AFTER_MS_FIELD_NUMBER: _ClassVar[int]
    kind: ErrorKind
    message: str
    retry_after_ms: int
    def __init__(self, kind: _Optional[_Union[ErrorKind, str]] = ..., message: _Optional[str] = ..., retry_after_ms: _Optional[int] = ...) -> None: ...
