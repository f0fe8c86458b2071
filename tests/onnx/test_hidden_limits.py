from types import SimpleNamespace

import numpy as np
import pytest

from dlplugins.onnx import ExportError, export


@pytest.mark.parametrize(("compare", "limit"), [(int.__eq__, 777), (int.__gt__, 300_000)])
def test_a_plain_size_that_meets_a_number_in_a_config_is_noticed(tmp_path, compare, limit):
    config = SimpleNamespace(limit=limit)

    def model(x):
        return x * 2 if compare(int(x.shape[0]), config.limit) else x + 1

    with pytest.raises(ExportError):
        export(model, np.zeros((2, 3), np.float32), tmp_path / "model.onnx")
