"""The extension. include/blockmap/client.h has the contract of each call."""

import enum
import os
from collections.abc import Callable, Sequence
from typing import Any

from numpy.typing import NDArray

# A type's name, a shape and the bytes.
_Raw = tuple[str, list[int], NDArray[Any]]

def start_log_queue(wake_up: int, /) -> None:
    """From now on the client queues its lines, and writes to this eventfd when there are some."""

def stop_log_queue() -> None: ...
def take_log_queue() -> bytes:
    """The queued lines, as events."""

def find_place() -> tuple[list[str], int, int]: ...
def find_engine_task() -> tuple[int, int, str, bool] | None:
    """Under srun or mpirun: the fields of `other_launchers.Task`."""

def machine_identity() -> str: ...
def addresses_of_interface(name: str, /) -> list[str]: ...
def map_tensors(path: str | os.PathLike[str], /) -> dict[str, _Raw]: ...
def call_putting_off_errors(
    hook: Callable[..., object], main_thread: int, /, *arguments: Any
) -> None:
    """On that thread, what `hook` raises is raised by the next Python code that runs."""

def call_with_main_thread_held(call: Callable[[], object], /) -> None:
    """From another thread. The main one runs no Python code meanwhile."""

# By name: a type, a shape and whether it is a hashed table, whose shape is that of a row.
_Variables = dict[str, tuple[str, list[int], bool]]

class ExportStep:
    """runtime/reading/step.h describes it."""

    def number(self) -> int: ...
    def id(self) -> str: ...
    def variables(self) -> _Variables: ...
    def knows_unseen_keys(self, name: str, /) -> bool: ...
    def look_up(
        self, name: str, ids: NDArray[Any], rows: NDArray[Any], is_exact: bool, threads: int, /
    ) -> None: ...
    def keys(self, name: str, /) -> bytes: ...
    def fold(self) -> None: ...

class ExportFile:
    def tensors(self) -> dict[str, _Raw]: ...
    def is_delta(self) -> bool: ...
    def step(self, loaded: ExportStep | None) -> ExportStep: ...

def open_export(path: str | os.PathLike[str], /) -> ExportFile | None:
    """None for a safetensors file without an export's metadata."""

class ServingClient:
    """runtime/serving/serving_client.h describes it."""

    def clone(self) -> ServingClient: ...
    def variables(self) -> _Variables: ...
    def hold(self, step_id: str, /) -> tuple[str, int]: ...
    def release(self) -> None: ...
    def look_up(self, lookups: Sequence[tuple[int, NDArray[Any], NDArray[Any]]], /) -> None: ...
    def read(self, variable: int, values: NDArray[Any], /) -> None: ...

def connect_to_serving(
    pservers: str, credentials: str | os.PathLike[str] | None, insecure: bool, timeout: float
) -> ServingClient: ...

class Reduction(enum.Enum):
    sum = 0
    min = 1
    max = 2

class ValueOrigin(enum.Enum):
    startup_program = 0
    init_file = 1
    training = 2
    changed_model = 3

class BroadcastTime(enum.Enum):
    next_all_reduce = 0
    next_step = 1
    next_step_or_end = 2

class Preview:
    """runtime/client/preview.h describes it."""

    @property
    def dense(self) -> list[int]: ...
    @property
    def by_rows(self) -> list[tuple[int, NDArray[Any], NDArray[Any]]]:
        """Each variable, with the bytes of its ids and of its rows."""
    @property
    def trainers(self) -> int: ...
    @property
    def askers(self) -> int: ...
    @property
    def first_asker(self) -> int: ...
    @property
    def has_equal_samples(self) -> bool: ...

class PserverHold:
    """While it lives, the pservers wait for the script's job with this number."""

    def __init__(self, pservers: Sequence[str], job: int, /) -> None: ...
    def release(self) -> None:
        """No job follows."""

class Pooling(enum.Enum):
    sum = 0
    mean = 1
    mean_by_division = 2

# The fields of client::Feature.
_Feature = tuple[int, NDArray[Any], Pooling | None, NDArray[Any] | None, int, int | None]
# A feature's index, a matrix, and the first and the number of its columns there.
_Columns = tuple[int, NDArray[Any], int, int]

class FeatureLookup:
    def gradient(
        self, gradients: Sequence[_Columns], merges: bool, /
    ) -> tuple[NDArray[Any], NDArray[Any]]:
        """The bytes of one table's ids, and of their rows."""

class Client:
    def __init__(
        self,
        plan: str | os.PathLike[str],
        rank: int,
        credentials: str | os.PathLike[str],
        connect_seconds: float,
        failure_seconds: float,
        is_hopeless: Callable[[], bool],
        /,
        job: int = 0,
        default_seed: int | None = None,
        trace: str | os.PathLike[str] = "",
    ) -> None:
        """Stops waiting once `is_hopeless()`. runtime/job/terms.h explains the job and seed."""
    def find(self, variable: str, /) -> int: ...
    def job_values(self, variable: int, /) -> NDArray[Any]:
        """Its bytes as the pservers last gave them. They must not be written."""
    def parameter(self, variable: int, /) -> NDArray[Any]:
        """A view of those bytes that may be written. A write stays in this process."""
    def is_parameter_edited(self, variable: int, /) -> bool:
        """Whether that view differs from `job_values`."""
    def reset_parameter(self, variable: int, /) -> None:
        """Makes the view equal to `job_values`. Call it whenever those have changed."""
    def snapshot_parameter(self, variable: int, /) -> None:
        """The view keeps its values until it is reset."""
    def detach(self, variable: int, /) -> None:
        """The view keeps its values from now on, and `parameter` makes a new one."""
    def gradient(self, variable: int, /) -> NDArray[Any]: ...
    def pull_rows(self, variable: int, ids: NDArray[Any], rows: NDArray[Any], /) -> None:
        """PullRows and Wait."""
    def read_rows(self, variable: int, ids: NDArray[Any], rows: NDArray[Any], /) -> None: ...
    def start_lookup(self, features: Sequence[_Feature], /) -> FeatureLookup: ...
    def read_lookup(self, lookup: FeatureLookup, outputs: Sequence[_Columns], /) -> None: ...
    def set_learning_rate(self, rate: float, /) -> None: ...
    def offer(self, variable: int, /) -> None: ...
    def take_step(
        self,
        samples: int | None,
        scalars: dict[str, float],
        dense: list[int],
        by_rows: list[tuple[int, NDArray[Any], NDArray[Any]]],
        absent: list[int],
        assigned: list[int],
        /,
        next_ids: Sequence[tuple[int, Sequence[NDArray[Any]]]] = (),
        resume_point: dict[str, _Raw] = {},
    ) -> None:
        """From BeginStep to Wait. A push that is refused ends the job.

        A `resume_point` is the one for after this step.
        """
    def take_preview(
        self,
        samples: int | None,
        is_final: bool,
        dense: list[int],
        by_rows: list[tuple[int, NDArray[Any], NDArray[Any]]],
        absent: list[int],
        /,
        collectives: int | None = None,
    ) -> Preview: ...
    def awaited_after_collectives(self) -> int | None:
        """While another trainer's preview waits for this one: the `collectives` that it gave."""
    def combined(self, variable: int, /) -> NDArray[Any]: ...
    def sum_over_step(self, values: NDArray[Any], /) -> None: ...
    def step_total(self) -> float | None: ...
    def broadcast(self, tensors: dict[str, _Raw], time: BroadcastTime, /) -> None: ...
    def take_broadcasts(self) -> list[dict[str, _Raw]]: ...
    def refresh(self) -> None: ...
    def read(self, persistable: str, offset: int, values: NDArray[Any], /) -> None: ...
    def write(self, persistable: str, offset: int, values: NDArray[Any], /) -> None: ...
    def read_keys(self, variable: int, /) -> bytearray: ...
    def read_keyed_state(self, persistable: str, /) -> bytearray: ...
    def retain_keys(self, variable: int, keys: NDArray[Any], /) -> None: ...
    def write_rows(self, persistable: str, keys: NDArray[Any], rows: NDArray[Any], /) -> None: ...
    def all_reduce(self, purpose: str, reduction: Reduction, values: NDArray[Any], /) -> bool: ...
    def steps(self) -> int: ...
    def origin(self) -> ValueOrigin: ...
    def learning_rate(self) -> float: ...
    def traffic(self) -> tuple[int, int]:
        """Bytes sent, and bytes received."""
    def restored_state(self) -> dict[str, _Raw]: ...
    def wants_state(self) -> bool: ...
    def give_state(self, position: int, tensors: dict[str, _Raw], is_final: bool, /) -> None: ...
    def give_resume_point(self, tensors: dict[str, _Raw], /) -> None:
        """A process that takes this one's place finds them in its `restored_state`."""
    def note_irreplaceable(self, reason: str, /) -> None: ...
    def abort_for_restart(self, reason: str, /) -> None: ...
    def map_unless(self, fingerprint: str, /) -> tuple[str, str] | None:
        """The block map in force, as JSON and as a table, if it has another fingerprint."""
    def ask_for_checkpoint(self, and_stop: bool, /) -> None: ...
    def postpone_checkpoint(self) -> None: ...
    def is_checkpoint_urgent(self) -> bool: ...
    def flags(self) -> tuple[int, bool, bool, bool]:
        """The fields of client::JobFlags, in their order."""
    def await_checkpoint(self) -> None: ...
    def close(self) -> None:
        """Finish, which waits for the other trainers, and Close."""
    def close_at_exit(self, has_failed: bool, own_pservers: list[tuple[int, int]], /) -> None:
        """Leaves the job when the process exits with 0, and ends the job on any other status.

        It then waits for `own_pservers`, each a process id and the pipe of its log.
        """
    def abort(self, reason: str, /) -> None: ...
