import subprocess
import sys

import pytest

from dlplugins import Builtins, CompositionError, DLPluginsWarning, Factory, available_plugins
from plugins_contrib import Adam
from tests.robustness.support import output_of


@pytest.fixture
def install(tmp_path, monkeypatch):
    def install(package, entry):
        info = tmp_path / package / f"{package}-1.0.dist-info"
        info.mkdir(parents=True)
        (info / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {package}\nVersion: 1.0\n")
        (info / "entry_points.txt").write_text(f"[dlplugins]\n{entry}\n")
        monkeypatch.syspath_prepend(info.parent)

    return install


def test_an_installed_plugin_is_listed_and_taken_by_name(install):
    install("offering", "Adam = plugins_contrib:Adam")
    assert "Adam" in available_plugins()
    assert isinstance(Factory(Builtins, "Adam").new(), Adam)


def test_a_misspelt_name_gets_the_closest_spelling(install):
    install("offering", "Adam = plugins_contrib:Adam")
    with pytest.raises(CompositionError, match="Did you mean `Adam`"):
        Factory(Builtins, "adam")


def test_a_broken_package_fails_only_when_asked_for(install):
    install("broken", "Broken = no_such_module:Broken")
    assert "Broken" in available_plugins()
    with pytest.raises(CompositionError, match=r"`Broken` of the package `broken`.*no_such_module"):
        Factory(Builtins, "Broken")


def test_a_name_that_two_packages_offer_is_ambiguous(install):
    install("first", "Best = plugins_contrib:Adam")
    install("second", "Best = plugins_contrib:Momentum")
    with pytest.raises(CompositionError, match="Several packages offer `Best`"):
        Factory(Builtins, "Best")


@pytest.mark.parametrize(
    ("source", "message"),
    [("raise SystemExit(3)", "failed to load: SystemExit"), ("Odd = 3", "is not a class, but 3")],
)
def test_a_plugin_that_is_no_plugin_hides_no_other(install, tmp_path, source, message):
    install("offering", "Adam = plugins_contrib:Adam")
    install("odd", "Odd = odd_plugin:Odd")
    (tmp_path / "odd" / "odd_plugin.py").write_text(source)
    with pytest.raises(CompositionError, match=f"`Odd` of the package `odd`.* {message}"):
        Factory(Builtins, "Odd")
    sys.modules.pop("odd_plugin", None)
    assert isinstance(Factory(Builtins, "Adam").new(), Adam)


def test_unreadable_entry_points_are_reported_and_hide_no_others(install):
    install("offering", "Adam = plugins_contrib:Adam")
    install("garbled", "no equals sign")
    with pytest.warns(DLPluginsWarning, match="package `garbled` cannot be read"):
        assert "Adam" in available_plugins()


PROJECT = """
[build-system]
requires = ["hatchling"]
build-backend = "hatchling.build"

[project]
name = "dlplugins-sign"
version = "1.0"

[project.entry-points.dlplugins]
Sign = "dlplugins_sign:Sign"
"""
MODULE = """
import numpy as np
from dlplugins import fusible
from plugins_contrib import LearningRate

class Sign(LearningRate):
    class Optimizer:
        @fusible
        def delta(self):
            return np.sign(super().delta())
"""
USE = """
import sys
sys.path.append(sys.argv[1])
from dlplugins import Builtins, Factory, available_plugins

hp = Factory(Builtins, "Sign").new(learning_rate=0.25)
w = hp.DoubleWeight(3.0)
(w * w).train()
print("Sign" in available_plugins(), w.data)
"""


def test_a_separate_package_is_built_installed_and_composed_by_name(tmp_path):
    project, site = tmp_path / "project", tmp_path / "site"
    (project / "dlplugins_sign").mkdir(parents=True)
    (project / "pyproject.toml").write_text(PROJECT)
    (project / "dlplugins_sign" / "__init__.py").write_text(MODULE)
    offline = ["--no-index", "--no-build-isolation", "--disable-pip-version-check"]
    subprocess.run(
        [sys.executable, "-m", "pip", "install", *offline, "--target", site, project], check=True
    )
    assert output_of(USE, site) == ["True 2.75"]
