import os
from functools import partial

import pytest

from tests.helpers import context
from tests.onnx.support import Exported


@pytest.fixture
def hp():
    return context(machine="numpy")


@pytest.fixture
def exported(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)  # It takes longer than an export.
    return partial(Exported, folder=tmp_path)
