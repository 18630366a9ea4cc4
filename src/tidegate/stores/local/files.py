"""The files behind local://: opening, checking, growing and replacing them.

LMDB writes through a memory map, where a damaged file or a full disk is a signal and not an
exception. So a file is verified before it is mapped, and its space is written before it is used.
"""

from __future__ import annotations

import fcntl
import os
import shutil
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from mmap import PAGESIZE
from time import monotonic
from weakref import WeakValueDictionary

import lmdb

from tidegate.errors import StoreError
from tidegate.runtime.forks import ForkSafe
from tidegate.runtime.log import INFO, WARNING, log
from tidegate.stores.breaker import Breaker
from tidegate.stores.local import integrity
from tidegate.stores.local.directory import DATA_FILE, OWNER_FILE, Place, claim_directory
from tidegate.stores.local.lock import FileLock, FilesChangedError
from tidegate.stores.local.survey import is_locked, reclaim

_STEP = 16 * PAGESIZE
_LARGEST_GROWTH = 4 << 20
_CHECK_SECONDS = 0.01
_RETRY_SECONDS = 1.0
_FIX = "if its disk is full, make space, or else name another place with local:///some/dir"
_SHARED_PROCESS = "give each interpreter a process, as with WSGIApplicationGroup %{GLOBAL}"


class LocalFiles(ForkSafe):
    """One directory's environment in this process. Callers hold `lock` around every use."""

    env: lmdb.Environment

    def __init__(self, place: Place) -> None:
        super().__init__()
        self.place = place
        self.file_lock = FileLock(self)
        self.size = 0
        """How much is mapped, which is 0 until `env` is open."""
        self._data_path = self.file_lock.path = os.path.join(place.path, DATA_FILE)
        self._owner_path = os.path.join(place.path, OWNER_FILE)
        self._breaker = Breaker(f"local://{place.path}")
        self._opened = ExitStack()
        self._owner = self._process = -1
        self._loss = self._failure = ""
        self._retry_at = 0.0
        self._news: list[tuple[int, str]] = []

    def ready(self, create: bool) -> None:
        """Make `env` the environment that is at the path now."""
        if self.size and not self._is_current():
            self._loss = "was deleted or damaged"
            self.close()
        if self._process != os.getpid():  # uWSGI forks without telling Python
            self.close()
        if not self.size:
            if not (create or os.path.lexists(self._data_path)):
                raise StoreError(
                    f"there is no store in {self.place.path}; run this from the app's directory "
                    "and Python environment, or name one that `tidegate stores` lists"
                )
            with self._writing():
                self._open(create)
        self.file_lock.checked_until = monotonic() + _CHECK_SECONDS

    def recover(self, error: lmdb.Error) -> None:
        """Deal with a failed transaction, with the file locked, or raise StoreError."""
        if not self._is_current():
            return
        if isinstance(error, lmdb.MapFullError | lmdb.MapResizedError):
            size = os.fstat(self.file_lock.descriptor).st_size
            if size == self.size:
                with self._writing():
                    size = self._extend(size + min(size // 8 + 1, _LARGEST_GROWTH))
            self.env.set_mapsize(size)
            self.size = size
        elif isinstance(error, integrity.DAMAGE):
            self._discard(str(error))
        else:
            self.close()
            raise StoreError(f"LMDB failed in {self.place.path}: {error}") from error

    def report(self, error: StoreError | None) -> None:
        """Tell of how a call ended. No lock is held, as a log handler may use a limiter."""
        with self.lock:
            news, self._news = self._news, []
        for level, line in news:
            log.log(level, "store %s %s", self._breaker.location, line)
        # On a full disk, calls that need no space go on succeeding between those that fail.
        self._breaker.judge(error, monotonic(), monotonic() >= self._retry_at + _RETRY_SECONDS)
        self.file_lock.has_news = bool(self._breaker.cause or self._news)

    def close(self) -> None:
        lock = self.file_lock
        lock.checked_until, lock.descriptor, lock.given_up = 0.0, -1, None
        self._owner, self.size = -1, 0
        self._opened.close()

    __del__ = after_fork = close

    def _open(self, create: bool) -> None:
        """Map the data file. If the lock could not be had, the next call carries on."""
        lock = self.file_lock
        if lock.descriptor < 0:
            if create and not os.path.exists(self.place.path):
                reclaim(self.place.path)
            if create or os.geteuid():  # root may work on any user's store, but adds no file to it
                claim_directory(self.place.path)
            self._process, self._owner = os.getpid(), self._open_file(self._owner_path, create)
            lock.descriptor = self._open_file(self._data_path, create)
        lock.take()
        # By its descriptor where possible, so that the file that is mapped is the one locked.
        path = f"/proc/self/fd/{lock.descriptor}"
        path = path if os.path.exists(path) else self._data_path
        damage = None
        if os.stat(path).st_size and not is_locked(self._owner_path):
            fcntl.flock(lock.descriptor, fcntl.LOCK_UN)  # nobody should wait while it is verified
            damage = integrity.damage_at_rest(path, self._owner_path)
            lock.take()
        fcntl.flock(self._owner, fcntl.LOCK_SH | fcntl.LOCK_NB)
        if not self._is_current():
            raise FileNotFoundError
        if not os.stat(path).st_size:
            self._fill(path)
        # What looked like damage may have been another worker's write.
        elif damage := integrity.damage_at_rest(path) if damage else integrity.plain_damage(path):
            self._discard(damage)
            raise FilesChangedError
        size = self._extend(_STEP)  # LMDB cuts the file to this, so it must be what others map
        env = integrity.open_environment(path, map_size=size, writemap=True, sync=False)
        self.env, self.size, lock.begin = self._opened.enter_context(env), size, env.begin
        if create:
            with suppress(OSError):
                note = integrity.seal_of(path) + os.fsencode(self.place.app)
                os.ftruncate(self._owner, os.pwrite(self._owner, note, 0))
        self._news.append((INFO, "holds this host's rate limit counts"))
        if self._loss:
            self._news.append((WARNING, f"{self._loss}, so its counts start again"))
        self._loss, lock.has_news = "", True

    def _open_file(self, path: str, create: bool) -> int:
        descriptor = os.open(path, os.O_RDWR | os.O_NOFOLLOW | (os.O_CREAT if create else 0), 0o600)
        self._opened.callback(os.close, descriptor)
        return descriptor

    def _fill(self, path: str) -> None:
        """Make an empty data file into a store."""
        if os.fstat(self._owner).st_size:
            self._loss = self._loss or "was deleted or damaged"
        else:
            self._carry_over(path)
        try:
            # Without a write map, LMDB reports a full disk as an error.
            integrity.open_environment(path, map_size=_STEP).close()
        except lmdb.Error:
            os.truncate(path, 0)
            raise

    def _carry_over(self, path: str) -> None:
        for directory in self.place.earlier:
            old = os.path.join(directory, DATA_FILE)
            if directory != self.place.path and os.path.exists(old):
                try:
                    claim_directory(directory)
                    shutil.copyfile(old, path)
                    problem = integrity.damage_at_rest(path)
                except (OSError, lmdb.Error) as error:
                    problem = str(error)
                if problem:
                    os.truncate(path, 0)
                    self._loss = f"could not copy the one in {directory} ({problem})"
                return

    def _extend(self, size: int) -> int:
        """Write zeros until the data file is at least `size` long, and return its length."""
        descriptor = self.file_lock.descriptor
        length = before = os.fstat(descriptor).st_size
        size += -size % _STEP
        try:
            while length < size:
                length += os.pwrite(descriptor, bytes(size - length), length)
        except OSError:
            os.ftruncate(descriptor, before)
            raise
        return length

    def _is_current(self) -> bool:
        same = os.path.samestat
        with suppress(OSError):
            data, owner = os.stat(self._data_path), os.stat(self._owner_path)
            if same(data, os.fstat(self.file_lock.descriptor)) and data.st_size >= self.size:
                return same(owner, os.fstat(self._owner))
        return False

    def _discard(self, damage: str) -> None:
        os.unlink(self._data_path)
        self._loss = f"was damaged ({damage})"
        self.close()

    @contextmanager
    def _writing(self) -> Iterator[None]:
        """Turn a failure into StoreError, and for a while repeat that without trying."""
        if monotonic() < self._retry_at:
            raise StoreError(self._failure)
        try:
            yield
        except (OSError, lmdb.Error) as error:
            # Another process may be seeing whether the store is dead, or deleting it.
            raced = self._owner >= 0 and isinstance(error, BlockingIOError | FileNotFoundError)
            if not self.size:
                self.close()
            if raced or reclaim(self.place.path):
                raise FilesChangedError from error
            fix = _SHARED_PROCESS if "already open" in str(error) else _FIX
            self._failure = f"cannot write the store in {self.place.path} ({error}); {fix}"
            self._retry_at = monotonic() + _RETRY_SECONDS
            raise StoreError(self._failure) from error


_opened: WeakValueDictionary[str, LocalFiles] = WeakValueDictionary()
_opening = ForkSafe()


def files_at(place: Place) -> LocalFiles:
    """Return this process's only handle on `place`, since LMDB allows no second one."""
    # Made outside the lock, since it registers for forks, and a fork takes the two locks in turn.
    files = LocalFiles(place)
    with _opening.lock:
        return _opened.setdefault(os.path.realpath(place.path), files)
