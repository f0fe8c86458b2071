import pytest

from dlplugins import Builtins, CompositionError, Factory, available_plugins
from plugins_contrib import Adam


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
    with pytest.raises(CompositionError, match=r"`Broken`.*no_such_module"):
        Factory(Builtins, "Broken")


def test_a_name_that_two_packages_offer_is_ambiguous(install):
    install("first", "Best = plugins_contrib:Adam")
    install("second", "Best = plugins_contrib:Momentum")
    with pytest.raises(CompositionError, match="Several packages offer `Best`"):
        Factory(Builtins, "Best")
