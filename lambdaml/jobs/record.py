"""A job's keys in the store, and reading and writing its documents.

jobs/NAME/job.json                          the Spec
jobs/NAME/sweep.json                        in its place, a sweep's; its trials are the jobs NAME-1, NAME-2, ...
jobs/NAME/RUN/markers/G.json                a Marker for each generation
jobs/NAME/RUN/generations/G/...             heartbeats, logs, traces, output and launcher slots
jobs/NAME/RUN/checkpoints/G-N/...           each rank's state, and the manifest that commits them
jobs/NAME/RUN/shards/..., input/...         parsed and uploaded data
jobs/NAME/RUN/code.msgpack                  the user's Python files
jobs/NAME/RUN/model-G.safetensors
messages/NAME/RUN/G/...                     in the channel
"""

import hashlib
import re
import secrets
from collections.abc import Callable, Iterable
from typing import Self, TypeVar

import msgspec

from lambdaml.data.source import Source
from lambdaml.errors import InputError
from lambdaml.formats import RECORD_FORMAT, decode_versioned
from lambdaml.jobs.documents import Heartbeat, Marker, Spec
from lambdaml.jobs.options import Options
from lambdaml.jobs.prices import load_overrides
from lambdaml.models.user_code import Code
from lambdaml.stores import DurableStore
from lambdaml.sync.names import MESSAGES, check_job_name

T = TypeVar("T")

JOBS = "jobs"
MANIFEST = "manifest.json"
_SHARD_LAYOUT = 2  # a release that lays shards out differently parses them again
SCRIPT_FILES = "model-files/"  # what a script wrote on Lambda. It is kept as a model is
CODE_FILE = "code.msgpack"


def new_token() -> str:
    return secrets.token_hex(8)


def digest_of(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:32]


def spec_key(name: str) -> str:
    return f"{JOBS}/{name}/job.json"


def sweep_key(name: str) -> str:
    return f"{JOBS}/{name}/sweep.json"


def run_folder(name: str, run: str) -> str:
    return f"{JOBS}/{name}/{run}/"


def shard_folder(root: str, train: Source | None, test: Source | None, options: Options, workers: int) -> str:
    """Named by all that parsed shards depend on. Each rank's is complete once its ``index`` is there."""
    seed = options.seed if options.validation else 0
    identity = _SHARD_LAYOUT, train, test, options.labels, options.validation, seed, workers
    return f"{root}{digest_of(msgspec.json.encode(identity))[:16]}/"


def is_in_a_run(key: str) -> bool:
    """Whether a key is in the folder of some job's run, and so one that we wrote."""
    return re.match(rf"{JOBS}/[^/]+/[0-9a-f]{{16}}/", key) is not None


def is_model(key: str) -> bool:
    return is_in_a_run(key) and key.split("/")[3].startswith("model-")


def checkpoint_order(checkpoint: str) -> tuple[int, ...]:
    return tuple(map(int, checkpoint.split("-")))


class Record:
    def __init__(self, store: DurableStore, spec: Spec) -> None:
        self.store = store
        self.spec = spec
        self.name = spec.name
        self.folder = run_folder(spec.name, spec.run)
        self.messages = f"{MESSAGES}/{spec.name}/{spec.run}/"

    @classmethod
    def find(cls, store: DurableStore, name: str) -> Self | None:
        check_job_name(name)
        if (data := store.get(spec_key(name))) is None:
            return None
        return cls(store, decode_versioned(data, Spec, RECORD_FORMAT, f"The record {store.url_of(spec_key(name))}"))

    @classmethod
    def open(cls, store: DurableStore, name: str) -> Self:
        if (record := cls.find(store, name)) is None:
            if store.get(sweep_key(name)):
                raise InputError(
                    f"{name!r} is a sweep. Name one of its trials, such as {name}-1; Ctrl-C stops them all."
                )
            raise InputError(
                f"There is no job {name!r} in {store.url}. "
                "`lambdaml jobs` lists them; for a job on Lambda, add --on lambda."
            )
        return record

    @property
    def is_remote(self) -> bool:
        return self.store.url.startswith("s3://")

    def code(self) -> Code:
        """The user's files, as they were when the job was submitted."""
        if self.spec.code is None:
            return {}
        data = self.store.get(self.folder + CODE_FILE) or b""
        if digest_of(data) != self.spec.code:
            raise InputError(f"The code of job {self.name!r} is missing or has been changed. Start a new job.")
        return msgspec.msgpack.decode(data, type=Code)

    def prices(self) -> dict[str, float]:
        return self.spec.prices | load_overrides()

    def shard_folder(self, marker: Marker) -> str:
        spec = self.spec
        return shard_folder(
            spec.shards or f"{self.folder}shards/", spec.train, spec.test, marker.options, marker.workers
        )

    def channel(self, marker: Marker) -> str:
        return marker.options.channel or self.store.url

    def marker(self, generation: int, wait: float = 0.0, waited: float = 0.0) -> Marker | None:
        if generation == 1:
            # Derived, so that submitting a job is one atomic write.
            spec = self.spec
            deadline = spec.created + spec.options.max_time
            return Marker(
                generation=1,
                state="running",
                token=spec.run,
                time=spec.created,
                options=spec.options,
                site=spec.site,
                deadline=deadline,
            )
        key = f"{self.folder}markers/{generation}.json"
        data = self.store.wait([key], wait, waited).get(key)
        return None if data is None else self._decode(key, data, Marker)

    def latest(self, known: int = 1) -> Marker:
        """The newest marker, in logarithmically many reads from a generation known to exist."""
        if (marker := self.marker(known)) is None:
            raise InputError(f"Job {self.name!r} has no generation {known}. Was it cleaned?")
        return self.newest_from(marker)

    def newest_from(self, marker: Marker) -> Marker:
        stride = 1
        while True:
            if later := self.marker(marker.generation + stride):
                marker, stride = later, stride * 2
            elif stride == 1:
                return marker
            else:
                stride = 1

    def propose(self, marker: Marker) -> Marker:
        """Write the marker unless its generation has one, and return the one that stands."""
        if self.store.put_if_absent(f"{self.folder}markers/{marker.generation}.json", msgspec.json.encode(marker)):
            return marker
        standing = self.marker(marker.generation)
        assert standing is not None
        return standing

    def rank_key(self, generation: int, rank: int, kind: str = "heartbeat.json") -> str:
        return f"{self.folder}generations/{generation}/{rank}.{kind}"

    def claim(self, generation: int, beat: Heartbeat) -> bool:
        return self.store.put_if_absent(self.rank_key(generation, beat.rank), msgspec.json.encode(beat))

    def beat(self, generation: int, beat: Heartbeat) -> None:
        self.store.put(self.rank_key(generation, beat.rank), msgspec.json.encode(beat))

    def swap_beat(self, generation: int, beat: Heartbeat, if_standing: Callable[[Heartbeat], bool]) -> Heartbeat | None:
        """Replace the rank's heartbeat, atomically, if it meets the condition. Returns the one that was replaced."""
        key = self.rank_key(generation, beat.rank)
        while found := self.store.get_versioned(key):
            if not if_standing(standing := self._decode(key, found[0], Heartbeat)):
                break
            if self.store.compare_and_swap(key, found[1], msgspec.json.encode(beat)):
                return standing
        return None

    def heartbeats(self, generation: int, ranks: Iterable[int]) -> dict[int, Heartbeat]:
        found = self.store.get_many([self.rank_key(generation, rank) for rank in ranks])
        beats = (self._decode(key, data, Heartbeat) for key, data in found.items())
        return {beat.rank: beat for beat in beats}

    def take_launcher_slot(self, generation: int) -> int | None:
        """0 for the first who asks to launch this generation, 1 for the second, and None after that."""
        for slot in (0, 1):
            if self.store.put_if_absent(f"{self.folder}generations/{generation}/launcher-{slot}", new_token().encode()):
                return slot
        return None

    def request_stop(self, marker: Marker) -> None:
        self.store.put(self._stop_key(marker), b"")

    def stop_requested(self, marker: Marker) -> bool:
        return self.store.get(self._stop_key(marker)) is not None

    def checkpoints(self) -> list[str]:
        """The committed checkpoints, newest first."""
        paths = (entry.key.split("/") for entry in self.store.entries(f"{self.folder}checkpoints/"))
        return sorted((path[-2] for path in paths if path[-1] == MANIFEST), key=checkpoint_order, reverse=True)

    def _stop_key(self, marker: Marker) -> str:
        # A request holds for the generations up to the next resume.
        return f"{self.folder}generations/{marker.first_generation}/stop"

    def _decode(self, key: str, data: bytes, kind: type[T]) -> T:
        return decode_versioned(data, kind, RECORD_FORMAT, f"The record {self.store.url_of(key)}")
