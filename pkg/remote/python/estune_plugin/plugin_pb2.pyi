from google.protobuf.internal import containers as _containers
from google.protobuf.internal import enum_type_wrapper as _enum_type_wrapper
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor
MEASURE_DISTANCE: Measure
MEASURE_KEPT_LOSS: Measure
MEASURE_METRIC: Measure
MEASURE_NOISE: Measure
MEASURE_NONE: Measure
MEASURE_PROBE: Measure
MEASURE_SAMPLE_GRADS: Measure
MEASURE_WEIGHTS: Measure

class Average(_message.Message):
    __slots__ = ["fade", "push"]
    FADE_FIELD_NUMBER: _ClassVar[int]
    PUSH_FIELD_NUMBER: _ClassVar[int]
    fade: float
    push: float
    def __init__(self, push: _Optional[float] = ..., fade: _Optional[float] = ...) -> None: ...

class Decision(_message.Message):
    __slots__ = ["average", "batch_reason", "batch_rule", "batch_size", "go_back", "keep", "measure", "skip", "step_reason", "step_rule", "step_size", "stop", "stop_reason", "wanted_step_size"]
    AVERAGE_FIELD_NUMBER: _ClassVar[int]
    BATCH_REASON_FIELD_NUMBER: _ClassVar[int]
    BATCH_RULE_FIELD_NUMBER: _ClassVar[int]
    BATCH_SIZE_FIELD_NUMBER: _ClassVar[int]
    GO_BACK_FIELD_NUMBER: _ClassVar[int]
    KEEP_FIELD_NUMBER: _ClassVar[int]
    MEASURE_FIELD_NUMBER: _ClassVar[int]
    SKIP_FIELD_NUMBER: _ClassVar[int]
    STEP_REASON_FIELD_NUMBER: _ClassVar[int]
    STEP_RULE_FIELD_NUMBER: _ClassVar[int]
    STEP_SIZE_FIELD_NUMBER: _ClassVar[int]
    STOP_FIELD_NUMBER: _ClassVar[int]
    STOP_REASON_FIELD_NUMBER: _ClassVar[int]
    WANTED_STEP_SIZE_FIELD_NUMBER: _ClassVar[int]
    average: Average
    batch_reason: str
    batch_rule: str
    batch_size: int
    go_back: bool
    keep: bool
    measure: int
    skip: bool
    step_reason: str
    step_rule: str
    step_size: float
    stop: bool
    stop_reason: str
    wanted_step_size: float
    def __init__(self, step_size: _Optional[float] = ..., step_rule: _Optional[str] = ..., step_reason: _Optional[str] = ..., wanted_step_size: _Optional[float] = ..., batch_size: _Optional[int] = ..., batch_reason: _Optional[str] = ..., measure: _Optional[int] = ..., skip: bool = ..., stop: bool = ..., stop_reason: _Optional[str] = ..., keep: bool = ..., go_back: bool = ..., batch_rule: _Optional[str] = ..., average: _Optional[_Union[Average, _Mapping]] = ...) -> None: ...

class Description(_message.Message):
    __slots__ = ["settings"]
    SETTINGS_FIELD_NUMBER: _ClassVar[int]
    settings: _containers.RepeatedCompositeFieldContainer[Setting]
    def __init__(self, settings: _Optional[_Iterable[_Union[Setting, _Mapping]]] = ...) -> None: ...

class Empty(_message.Message):
    __slots__ = []
    def __init__(self) -> None: ...

class Event(_message.Message):
    __slots__ = ["message", "name", "plugin"]
    MESSAGE_FIELD_NUMBER: _ClassVar[int]
    NAME_FIELD_NUMBER: _ClassVar[int]
    PLUGIN_FIELD_NUMBER: _ClassVar[int]
    message: str
    name: str
    plugin: str
    def __init__(self, name: _Optional[str] = ..., plugin: _Optional[str] = ..., message: _Optional[str] = ...) -> None: ...

class Input(_message.Message):
    __slots__ = ["decision", "events", "last_step_size", "noise", "observation", "requested", "samples", "signals", "step"]
    DECISION_FIELD_NUMBER: _ClassVar[int]
    EVENTS_FIELD_NUMBER: _ClassVar[int]
    LAST_STEP_SIZE_FIELD_NUMBER: _ClassVar[int]
    NOISE_FIELD_NUMBER: _ClassVar[int]
    OBSERVATION_FIELD_NUMBER: _ClassVar[int]
    REQUESTED_FIELD_NUMBER: _ClassVar[int]
    SAMPLES_FIELD_NUMBER: _ClassVar[int]
    SIGNALS_FIELD_NUMBER: _ClassVar[int]
    STEP_FIELD_NUMBER: _ClassVar[int]
    decision: Decision
    events: _containers.RepeatedCompositeFieldContainer[Event]
    last_step_size: float
    noise: NoiseSample
    observation: Observation
    requested: int
    samples: int
    signals: _containers.RepeatedCompositeFieldContainer[Reading]
    step: int
    def __init__(self, step: _Optional[int] = ..., samples: _Optional[int] = ..., requested: _Optional[int] = ..., observation: _Optional[_Union[Observation, _Mapping]] = ..., noise: _Optional[_Union[NoiseSample, _Mapping]] = ..., signals: _Optional[_Iterable[_Union[Reading, _Mapping]]] = ..., decision: _Optional[_Union[Decision, _Mapping]] = ..., events: _Optional[_Iterable[_Union[Event, _Mapping]]] = ..., last_step_size: _Optional[float] = ...) -> None: ...

class NoiseSample(_message.Message):
    __slots__ = ["full_grad_norm_sq", "loss", "noise", "parts"]
    FULL_GRAD_NORM_SQ_FIELD_NUMBER: _ClassVar[int]
    LOSS_FIELD_NUMBER: _ClassVar[int]
    NOISE_FIELD_NUMBER: _ClassVar[int]
    PARTS_FIELD_NUMBER: _ClassVar[int]
    full_grad_norm_sq: float
    loss: float
    noise: float
    parts: int
    def __init__(self, parts: _Optional[int] = ..., loss: _Optional[float] = ..., full_grad_norm_sq: _Optional[float] = ..., noise: _Optional[float] = ...) -> None: ...

class Observation(_message.Message):
    __slots__ = ["batch_size", "budget", "can_average", "can_go_back", "distance_sq", "fixed_batch", "grad_norm_sq", "grad_variance", "kept_loss", "late", "loss", "metric_grad_norm_sq", "non_finite", "optimizer", "own_step_size", "part_norm_sq", "parts", "population", "probe", "refused_batch", "weight_norm_sq"]
    BATCH_SIZE_FIELD_NUMBER: _ClassVar[int]
    BUDGET_FIELD_NUMBER: _ClassVar[int]
    CAN_AVERAGE_FIELD_NUMBER: _ClassVar[int]
    CAN_GO_BACK_FIELD_NUMBER: _ClassVar[int]
    DISTANCE_SQ_FIELD_NUMBER: _ClassVar[int]
    FIXED_BATCH_FIELD_NUMBER: _ClassVar[int]
    GRAD_NORM_SQ_FIELD_NUMBER: _ClassVar[int]
    GRAD_VARIANCE_FIELD_NUMBER: _ClassVar[int]
    KEPT_LOSS_FIELD_NUMBER: _ClassVar[int]
    LATE_FIELD_NUMBER: _ClassVar[int]
    LOSS_FIELD_NUMBER: _ClassVar[int]
    METRIC_GRAD_NORM_SQ_FIELD_NUMBER: _ClassVar[int]
    NON_FINITE_FIELD_NUMBER: _ClassVar[int]
    OPTIMIZER_FIELD_NUMBER: _ClassVar[int]
    OWN_STEP_SIZE_FIELD_NUMBER: _ClassVar[int]
    PARTS_FIELD_NUMBER: _ClassVar[int]
    PART_NORM_SQ_FIELD_NUMBER: _ClassVar[int]
    POPULATION_FIELD_NUMBER: _ClassVar[int]
    PROBE_FIELD_NUMBER: _ClassVar[int]
    REFUSED_BATCH_FIELD_NUMBER: _ClassVar[int]
    WEIGHT_NORM_SQ_FIELD_NUMBER: _ClassVar[int]
    batch_size: int
    budget: int
    can_average: bool
    can_go_back: bool
    distance_sq: float
    fixed_batch: bool
    grad_norm_sq: float
    grad_variance: float
    kept_loss: float
    late: bool
    loss: float
    metric_grad_norm_sq: float
    non_finite: bool
    optimizer: Optimizer
    own_step_size: float
    part_norm_sq: float
    parts: int
    population: int
    probe: Probe
    refused_batch: int
    weight_norm_sq: float
    def __init__(self, loss: _Optional[float] = ..., batch_size: _Optional[int] = ..., grad_norm_sq: _Optional[float] = ..., non_finite: bool = ..., metric_grad_norm_sq: _Optional[float] = ..., parts: _Optional[int] = ..., part_norm_sq: _Optional[float] = ..., grad_variance: _Optional[float] = ..., population: _Optional[int] = ..., distance_sq: _Optional[float] = ..., weight_norm_sq: _Optional[float] = ..., probe: _Optional[_Union[Probe, _Mapping]] = ..., optimizer: _Optional[_Union[Optimizer, _Mapping]] = ..., own_step_size: _Optional[float] = ..., budget: _Optional[int] = ..., fixed_batch: bool = ..., refused_batch: _Optional[int] = ..., kept_loss: _Optional[float] = ..., can_go_back: bool = ..., late: bool = ..., can_average: bool = ...) -> None: ...

class Optimizer(_message.Message):
    __slots__ = ["alternating_gain", "dampening", "measured", "momentum", "nesterov", "preconditioned", "steady_gain", "trial_step"]
    ALTERNATING_GAIN_FIELD_NUMBER: _ClassVar[int]
    DAMPENING_FIELD_NUMBER: _ClassVar[int]
    MEASURED_FIELD_NUMBER: _ClassVar[int]
    MOMENTUM_FIELD_NUMBER: _ClassVar[int]
    NESTEROV_FIELD_NUMBER: _ClassVar[int]
    PRECONDITIONED_FIELD_NUMBER: _ClassVar[int]
    STEADY_GAIN_FIELD_NUMBER: _ClassVar[int]
    TRIAL_STEP_FIELD_NUMBER: _ClassVar[int]
    alternating_gain: float
    dampening: float
    measured: bool
    momentum: float
    nesterov: bool
    preconditioned: bool
    steady_gain: float
    trial_step: float
    def __init__(self, momentum: _Optional[float] = ..., dampening: _Optional[float] = ..., nesterov: bool = ..., preconditioned: bool = ..., measured: bool = ..., steady_gain: _Optional[float] = ..., alternating_gain: _Optional[float] = ..., trial_step: _Optional[float] = ...) -> None: ...

class Outlook(_message.Message):
    __slots__ = ["follows_own", "max_grad_norm_sq", "max_loss", "shrink_above", "wait"]
    FOLLOWS_OWN_FIELD_NUMBER: _ClassVar[int]
    MAX_GRAD_NORM_SQ_FIELD_NUMBER: _ClassVar[int]
    MAX_LOSS_FIELD_NUMBER: _ClassVar[int]
    SHRINK_ABOVE_FIELD_NUMBER: _ClassVar[int]
    WAIT_FIELD_NUMBER: _ClassVar[int]
    follows_own: bool
    max_grad_norm_sq: float
    max_loss: float
    shrink_above: float
    wait: bool
    def __init__(self, wait: bool = ..., max_loss: _Optional[float] = ..., max_grad_norm_sq: _Optional[float] = ..., follows_own: bool = ..., shrink_above: _Optional[float] = ...) -> None: ...

class Output(_message.Message):
    __slots__ = ["average", "batch_size", "error", "events", "go_back", "keep", "measure", "outlook", "reason", "signals", "skip", "step_size", "stop"]
    AVERAGE_FIELD_NUMBER: _ClassVar[int]
    BATCH_SIZE_FIELD_NUMBER: _ClassVar[int]
    ERROR_FIELD_NUMBER: _ClassVar[int]
    EVENTS_FIELD_NUMBER: _ClassVar[int]
    GO_BACK_FIELD_NUMBER: _ClassVar[int]
    KEEP_FIELD_NUMBER: _ClassVar[int]
    MEASURE_FIELD_NUMBER: _ClassVar[int]
    OUTLOOK_FIELD_NUMBER: _ClassVar[int]
    REASON_FIELD_NUMBER: _ClassVar[int]
    SIGNALS_FIELD_NUMBER: _ClassVar[int]
    SKIP_FIELD_NUMBER: _ClassVar[int]
    STEP_SIZE_FIELD_NUMBER: _ClassVar[int]
    STOP_FIELD_NUMBER: _ClassVar[int]
    average: Average
    batch_size: int
    error: str
    events: _containers.RepeatedCompositeFieldContainer[Event]
    go_back: bool
    keep: bool
    measure: int
    outlook: Outlook
    reason: str
    signals: _containers.RepeatedCompositeFieldContainer[Reading]
    skip: bool
    step_size: float
    stop: bool
    def __init__(self, step_size: _Optional[float] = ..., batch_size: _Optional[int] = ..., skip: bool = ..., stop: bool = ..., reason: _Optional[str] = ..., measure: _Optional[int] = ..., events: _Optional[_Iterable[_Union[Event, _Mapping]]] = ..., signals: _Optional[_Iterable[_Union[Reading, _Mapping]]] = ..., error: _Optional[str] = ..., keep: bool = ..., go_back: bool = ..., outlook: _Optional[_Union[Outlook, _Mapping]] = ..., average: _Optional[_Union[Average, _Mapping]] = ...) -> None: ...

class Probe(_message.Message):
    __slots__ = ["cross", "curvature", "difference_sq", "step_norm_sq"]
    CROSS_FIELD_NUMBER: _ClassVar[int]
    CURVATURE_FIELD_NUMBER: _ClassVar[int]
    DIFFERENCE_SQ_FIELD_NUMBER: _ClassVar[int]
    STEP_NORM_SQ_FIELD_NUMBER: _ClassVar[int]
    cross: float
    curvature: float
    difference_sq: float
    step_norm_sq: float
    def __init__(self, curvature: _Optional[float] = ..., step_norm_sq: _Optional[float] = ..., cross: _Optional[float] = ..., difference_sq: _Optional[float] = ...) -> None: ...

class Reading(_message.Message):
    __slots__ = ["label", "name", "number"]
    LABEL_FIELD_NUMBER: _ClassVar[int]
    NAME_FIELD_NUMBER: _ClassVar[int]
    NUMBER_FIELD_NUMBER: _ClassVar[int]
    label: str
    name: str
    number: float
    def __init__(self, name: _Optional[str] = ..., number: _Optional[float] = ..., label: _Optional[str] = ...) -> None: ...

class Setting(_message.Message):
    __slots__ = ["doc", "kind", "name"]
    DOC_FIELD_NUMBER: _ClassVar[int]
    KIND_FIELD_NUMBER: _ClassVar[int]
    NAME_FIELD_NUMBER: _ClassVar[int]
    doc: str
    kind: str
    name: str
    def __init__(self, name: _Optional[str] = ..., kind: _Optional[str] = ..., doc: _Optional[str] = ...) -> None: ...

class Settings(_message.Message):
    __slots__ = ["json"]
    JSON_FIELD_NUMBER: _ClassVar[int]
    json: str
    def __init__(self, json: _Optional[str] = ...) -> None: ...

class Signal(_message.Message):
    __slots__ = ["is_label", "name"]
    IS_LABEL_FIELD_NUMBER: _ClassVar[int]
    NAME_FIELD_NUMBER: _ClassVar[int]
    is_label: bool
    name: str
    def __init__(self, name: _Optional[str] = ..., is_label: bool = ...) -> None: ...

class Spec(_message.Message):
    __slots__ = ["doc", "first_measure", "name", "needs", "patient", "provides", "role", "state_version", "stateful", "uses"]
    DOC_FIELD_NUMBER: _ClassVar[int]
    FIRST_MEASURE_FIELD_NUMBER: _ClassVar[int]
    NAME_FIELD_NUMBER: _ClassVar[int]
    NEEDS_FIELD_NUMBER: _ClassVar[int]
    PATIENT_FIELD_NUMBER: _ClassVar[int]
    PROVIDES_FIELD_NUMBER: _ClassVar[int]
    ROLE_FIELD_NUMBER: _ClassVar[int]
    STATEFUL_FIELD_NUMBER: _ClassVar[int]
    STATE_VERSION_FIELD_NUMBER: _ClassVar[int]
    USES_FIELD_NUMBER: _ClassVar[int]
    doc: str
    first_measure: int
    name: str
    needs: _containers.RepeatedCompositeFieldContainer[Signal]
    patient: bool
    provides: _containers.RepeatedCompositeFieldContainer[Signal]
    role: str
    state_version: int
    stateful: bool
    uses: _containers.RepeatedCompositeFieldContainer[Signal]
    def __init__(self, name: _Optional[str] = ..., role: _Optional[str] = ..., doc: _Optional[str] = ..., needs: _Optional[_Iterable[_Union[Signal, _Mapping]]] = ..., uses: _Optional[_Iterable[_Union[Signal, _Mapping]]] = ..., provides: _Optional[_Iterable[_Union[Signal, _Mapping]]] = ..., first_measure: _Optional[int] = ..., state_version: _Optional[int] = ..., stateful: bool = ..., patient: bool = ...) -> None: ...

class StateChunk(_message.Message):
    __slots__ = ["data", "version"]
    DATA_FIELD_NUMBER: _ClassVar[int]
    VERSION_FIELD_NUMBER: _ClassVar[int]
    data: bytes
    version: int
    def __init__(self, data: _Optional[bytes] = ..., version: _Optional[int] = ...) -> None: ...

class StepRequest(_message.Message):
    __slots__ = ["input", "sample_grad_lengths", "sample_grads"]
    INPUT_FIELD_NUMBER: _ClassVar[int]
    SAMPLE_GRADS_FIELD_NUMBER: _ClassVar[int]
    SAMPLE_GRAD_LENGTHS_FIELD_NUMBER: _ClassVar[int]
    input: Input
    sample_grad_lengths: _containers.RepeatedScalarFieldContainer[int]
    sample_grads: bytes
    def __init__(self, input: _Optional[_Union[Input, _Mapping]] = ..., sample_grads: _Optional[bytes] = ..., sample_grad_lengths: _Optional[_Iterable[int]] = ...) -> None: ...

class Measure(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = []
