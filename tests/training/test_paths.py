"""Every path that a user gives: home folders, URLs, permissions and links."""

import os
import stat
import tempfile
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

import pytest

from dlplugins import ArgumentError, CompositionError, Training, load, save
from dlplugins.core.paths import local_path
from dlplugins.onnx import export
from dlplugins.training.replacing import require_writable
from plugins_contrib import Adam, Dumping, TensorBoard
from tests.helpers import batch, context

URLS = ["s3://bucket/m", Path("s3://bucket/m"), "GS://b/m", "file:///m", "zip::s3://b/m", "s3:/b"]
NOBODY = 65534


class Noting(Training):
    notes: Path | None = None
    sources: tuple[Path, ...] = ()


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    for name in ("home", "work"):
        (tmp_path / name).mkdir()
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.chdir(tmp_path / "work")
    return tmp_path / "home"


@pytest.fixture(params=["save", "export"])
def write(request, machine):
    model = context(Adam, machine=machine).Dense(4, 3)
    model(batch()[0]).train()
    if request.param == "save":
        return lambda path: save(path, model)
    pytest.importorskip("onnx")
    return lambda path: export(model, batch()[0], path)


def existing(mode, path=Path("m")):
    path.write_bytes(b"old")
    path.chmod(mode)
    return path


def names_in(folder="."):
    return [path.name for path in Path(folder).iterdir()]


def mode_of(path):
    return stat.S_IMODE(path.stat().st_mode)


@contextmanager
def umask(mask):
    before = os.umask(mask)
    try:
        yield
    finally:
        os.umask(before)


@pytest.mark.parametrize("kind", [str, Path])
def test_a_tilde_is_the_home_folder(write, home, kind):
    write(kind("~/models/m"))
    assert (home / "models" / "m").stat().st_size
    assert not names_in()


def test_load_finds_the_home_folder(machine, home):
    model, other = (context(machine=machine, seed=seed).Dense(1, 1) for seed in (0, 1))
    save(home / "m", model)
    load("~/m", other)
    assert other.weight.data == model.weight.data


@pytest.mark.parametrize(
    ("plugin", "name"), [(Dumping, "dumping_path_prefix"), (TensorBoard, "tensorboard_dir")]
)
def test_shipped_plugins_write_at_home_and_refuse_urls(machine, home, plugin, name):
    hp = context(Adam, plugin, machine=machine, **{name: "~/out"})
    hp.DoubleWeight(1.0).train()
    assert names_in(home / "out")
    for url in URLS:
        with pytest.raises(CompositionError, match=f"`{name}`.*URL"):
            context(plugin, **{name: url})
    assert not names_in()


def test_any_path_hyperparameter_is_read_alike(machine, home):
    hp = context(Noting, machine=machine, notes="~/a", sources=["~/b", "c"])
    assert (hp.notes, hp.sources) == (home / "a", (home / "b", Path("c")))
    with pytest.raises(CompositionError, match="URL"):
        hp.notes = Path("s3://bucket/m")


@pytest.mark.parametrize("url", URLS, ids=repr)
def test_a_url_is_refused(write, url):
    for action in (write, require_writable, lambda path: load(path, context().Dense(1, 1))):
        with pytest.raises(ArgumentError, match="URL"):
            action(url)
    assert not names_in()


@pytest.mark.parametrize(
    "name", ["run-12:30/m", "a:b", "~no-such-user", "./~/m", "./s3:/m", "C:/m"]
)
def test_odd_local_names_are_left_alone(name):
    assert local_path(local_path(name)).absolute() == Path.cwd() / name


def test_an_unknown_home_and_what_is_no_path_are_named():
    with pytest.raises(ArgumentError, match="home folder"):
        local_path("~no-such-user/m")
    with pytest.raises(ArgumentError, match="not NoneType"):
        save(None, context().Dense(1, 1))


@pytest.mark.parametrize("mode", [0o600, 0o640, 0o666], ids=oct)
def test_permissions_are_kept_and_never_exceeded(write, mode):
    path, seen, real_open = existing(mode), [], os.open

    def noting_open(name, *arguments, **keywords):
        descriptor = real_open(name, *arguments, **keywords)
        if str(name).endswith(".partial"):
            seen.append(mode_of(Path(name)))
        return descriptor

    os.utime(path, (0, 0))
    with umask(0o022), mock.patch.object(os, "open", noting_open):
        write(path)
    assert (mode_of(path), seen) == (mode, [0o600])
    assert path.read_bytes() != b"old"
    assert path.stat().st_mtime > 0


@pytest.mark.parametrize("mask", [0o002, 0o077], ids=oct)
def test_a_new_file_follows_the_umask(write, mask):
    with umask(mask):
        write("m")
    assert mode_of(Path("m")) == 0o666 & ~mask


@pytest.mark.skipif(
    os.name != "posix" or os.geteuid() != 0, reason="Only root can give a file away."
)
def test_the_owner_and_the_group_are_kept_or_the_group_is_shut_out(write):
    path = existing(0o660)
    os.chown(path, NOBODY, NOBODY)
    write(path)
    assert (path.stat().st_uid, path.stat().st_gid, mode_of(path)) == (NOBODY, NOBODY, 0o660)
    with mock.patch.object(os, "chown", side_effect=PermissionError):
        write(path)
    assert mode_of(path) == 0o600


def test_a_read_only_file_is_left_alone(write):
    write("first")  # So that all is imported.
    user = os.geteuid()
    with tempfile.TemporaryDirectory() as folder:
        Path(folder).chmod(0o777)
        path = existing(0o444, Path(folder) / "m")
        os.seteuid(user or NOBODY)  # Root may write any file.
        try:
            for action in (write, require_writable):
                with pytest.raises(PermissionError) as caught:
                    action(path)
                assert Path(caught.value.filename).name == "m"
        finally:
            os.seteuid(user)
        assert (path.read_bytes(), names_in(folder)) == (b"old", ["m"])


def test_a_link_stays_and_its_target_is_written(write):
    target, link, dangling = existing(0o600), Path("link"), Path("dangling")
    link.symlink_to(target)
    dangling.symlink_to("new")
    write(link)
    write(dangling)
    assert (link.is_symlink(), dangling.is_symlink(), mode_of(target)) == (True, True, 0o600)
    assert target.read_bytes() != b"old"
    assert Path("new").stat().st_size


@pytest.mark.parametrize("name", ["folder", "missing/", "", "~"])
def test_a_folder_is_refused(write, name):
    Path("folder").mkdir()
    for action in (write, require_writable):
        with pytest.raises(IsADirectoryError, match="Name a file"):
            action(name)
    assert names_in() == ["folder"]


def test_a_pipe_is_not_replaced(write):
    os.mkfifo("pipe")
    with pytest.raises(ArgumentError, match="not a regular file"):
        write("pipe")
    assert Path("pipe").is_fifo()
