"""Whatever state the cache on disk is in, it changes nothing but the time."""

import errno
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from unittest import mock

import numpy as np
import pytest

from dlplugins import operation
from dlplugins.backends import disk_cache
from dlplugins.backends.cpu import plan
from dlplugins.core.caches import RecentlyUsed
from dlplugins.runtime import native_call
from tests.sizes.support import descent

KEY, OTHER = b"k" * 32, b"o" * 32
posix_only = pytest.mark.skipif(os.name != "posix", reason="needs POSIX permissions")


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("DLPLUGINS_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


def anew(run):
    """As in a new process. Gives the result, and how many programs LLVM had to compile."""
    with (
        mock.patch.object(native_call, "executables", RecentlyUsed(8)),
        mock.patch.object(plan, "object_code", wraps=plan.object_code) as llvm,
    ):
        return run(), llvm.call_count


def ragged():
    """Interpreted at first and then native, so its bits show when the machine changed."""
    hp, rng = descent("auto"), np.random.default_rng(0)
    w = hp.NDArrayWeight([0.5, -1.0])
    losses = [np.tanh(rng.normal(size=(3 + at % 5, 2)) @ w).sum().train() for at in range(14)]
    assert hp.executor.compilations == 1
    return np.array([*losses, *w.data]).tobytes()


def flip(path):
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 1
    path.write_bytes(content)


DAMAGE = {
    "a flipped bit": flip,
    "truncated": lambda path: os.truncate(path, path.stat().st_size // 2),
    "emptied": lambda path: os.truncate(path, 0),
    "removed": Path.unlink,
}


def test_a_seeded_run_gives_the_same_bits_with_any_state_of_the_cache(folder, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setenv("DLPLUGINS_CACHE_DIR", "")
        bits, _ = anew(ragged)
    assert not folder.exists()
    assert [anew(ragged), anew(ragged)] == [(bits, 1), (bits, 0)]
    for name, damage in DAMAGE.items():
        for path in list(folder.iterdir()):
            damage(path)
        assert [anew(ragged), anew(ragged)] == [(bits, 1), (bits, 0)], name


@pytest.mark.parametrize("number", [errno.ENOSPC, errno.EROFS], ids=["full", "read-only"])
def test_a_disk_that_refuses_a_write_still_serves_what_it_has(folder, monkeypatch, number):
    def full(descriptor, mode):
        os.close(descriptor)
        raise OSError(number, os.strerror(number))

    disk_cache.write(KEY, b"code")
    if number == errno.ENOSPC:
        monkeypatch.setattr(os, "fdopen", full)
    else:  # Permissions would not stop root.
        for owner, name in [(tempfile, "mkstemp"), (os, "utime")]:
            monkeypatch.setattr(owner, name, mock.Mock(side_effect=OSError(number, "read-only")))
    assert anew(ragged) == anew(ragged)
    assert disk_cache.read(KEY) == b"code"
    assert [path.stem for path in folder.iterdir()] == [KEY.hex()]


def test_a_file_in_place_of_the_folder_is_left_alone(folder):
    folder.write_text("mine")
    assert anew(ragged)[1] == 1
    assert folder.read_text() == "mine"


@pytest.mark.parametrize("make", [os.mkdir, *([os.mkfifo] if os.name == "posix" else [])])
def test_what_is_not_a_file_is_not_read(folder, make):
    folder.mkdir()
    make(folder / f"{KEY.hex()}.code")
    assert disk_cache.read(KEY) is None
    disk_cache.write(KEY, b"code")
    assert len(list(folder.iterdir())) == 1


@posix_only
@pytest.mark.parametrize("mode", [0o620, 0o602])
def test_a_file_that_others_could_have_written_is_not_read(folder, mode):
    disk_cache.write(KEY, b"code")
    (path,) = folder.iterdir()
    assert (folder.stat().st_mode & 0o777, path.stat().st_mode & 0o777) == (0o700, 0o600)
    path.chmod(mode)
    assert disk_cache.read(KEY) is None
    folder.chmod(0o770)
    disk_cache.write(KEY, b"code")
    assert disk_cache.read(KEY) == b"code"


def test_a_file_under_another_key_is_not_read(folder):
    disk_cache.write(KEY, b"code")
    (folder / f"{KEY.hex()}.code").rename(folder / f"{OTHER.hex()}.code")
    assert disk_cache.read(OTHER) is None


def test_over_its_bound_the_least_recently_used_go_and_the_users_files_stay(folder, monkeypatch):
    monkeypatch.setattr(disk_cache, "MOST_BYTES", 1000)
    folder.mkdir()
    (folder / "notes.code").write_bytes(bytes(5000))
    keys = [bytes([at]) * 32 for at in range(7)]
    for at, key in enumerate(keys):
        disk_cache.write(key, bytes(200))
        os.utime(folder / f"{key.hex()}.code", (at, at))
        assert disk_cache.read(keys[0])
    assert [at for at, key in enumerate(keys) if disk_cache.read(key)] == [0, 4, 5, 6]
    assert (folder / "notes.code").stat().st_size == 5000


def of_operation(body, rule=None, **options):
    def run():
        made, w = operation(**options)(body), descent("native", learning_rate=1).DoubleWeight(1.0)
        return (made.backward(rule) if rule else made)(w * np.ones(3)).sum().train(), w.data

    return anew(run)


def test_a_changed_operation_is_not_served_stale_code(folder):
    for gain in (2, 3):
        assert of_operation(lambda x, gain=gain: x * gain) == ((3 * gain, 1 - 3 * gain), 1)
    assert of_operation(lambda x: x * 3) == ((9, -8), 0)
    assert of_operation(lambda x: x + 3) == ((12, -2), 1)
    assert of_operation(lambda x: x + 3, lambda delta, out, x: -delta) == ((12, 4), 1)


def test_a_changed_array_in_an_operation_is_not_served_stale_code(folder):
    for middle in (1, 2):
        table = np.ones((5000, 1))
        table[2500] = middle  # Where its `repr` would not show it.
        (value, _), _ = of_operation(lambda x, table=table: x * table)
        assert value == 3 * table.sum()


def test_code_that_calls_python_is_kept_and_calls_todays_function(folder):
    rule, options = (lambda delta, out, x: delta), {"opaque": True}
    assert of_operation(lambda x: x * 2, rule, **options) == ((6, -2), 1)
    assert of_operation(lambda x: x * 5, rule, **options) == ((15, -2), 0)


PROCESS = """
import sys
import numpy as np
from dlplugins import Builtins, Factory

w = Factory(Builtins).new(machine="native").NDArrayWeight([0.5, -1.0])
print([np.tanh(np.ones((rows, 2)) @ w).sum().predict().hex() for rows in range(2, 9)])
print("dlplugins.backends.cpu.plan" in sys.modules)
"""


def test_processes_may_race_and_the_next_needs_no_compiler(folder):
    def start():
        command, root = [sys.executable, "-c", PROCESS], Path(__file__).parents[2]
        return subprocess.Popen(command, cwd=root, stdout=subprocess.PIPE, text=True)

    first, second = (each.communicate()[0].splitlines() for each in [start(), start()])
    assert first[0] == second[0]
    assert "True" in (first[1], second[1])
    assert all(path.name.count(".") == 1 for path in folder.iterdir())
    assert start().communicate()[0].splitlines() == [first[0], "False"]
