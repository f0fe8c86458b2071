"""What a notebook shows, and what happens in a live IPython shell."""

import pickle
import sys
from html.parser import HTMLParser
from xml.etree import ElementTree

import numpy as np
import pytest
from IPython.core.completer import provisionalcompleter
from IPython.core.interactiveshell import InteractiveShell
from IPython.utils.capture import capture_output
from traitlets.config import Config

from dlplugins import ArgumentError, CompositionError, History, Weights, draw, nn, operation
from plugins_contrib import Adam, ClipByGlobalNorm, LivePlot
from tests.helpers import batch, classifier, context

HOSTILE = '<script>alert("&amp;")</script> $x$ \\N'


class Page(HTMLParser):
    def __init__(self, shown):
        super().__init__()
        self.tags, self.texts = set(), []
        self.feed(shown._repr_html_())

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)

    def handle_data(self, text):
        self.texts.append(text)


def test_a_context_shows_its_plugins_in_order_and_its_hyperparameters():
    texts = Page(context(Adam, ClipByGlobalNorm, clip_norm=2.5)).texts
    assert " Builtins → WeightDecay → LearningRate → Adam → ClipByGlobalNorm" in texts
    assert texts[texts.index("clip_norm") :][:3] == ["clip_norm", "2.5", "ClipByGlobalNorm"]


def test_a_weight_shows_its_statistics_and_those_of_its_state():
    w = context(Adam, learning_rate=0.0).NDArrayWeight([1.0, 3.0], name="w")
    np.sum(w * w).train()
    texts = Page(w).texts
    assert texts[texts.index("data") :][:5] == ["data", "1", "2", "3", "1"]
    assert texts[texts.index("first_moment") :][:4] == ["first_moment", "0.2", "0.4", "0.6"]


@pytest.mark.parametrize("data", [[], [np.nan, np.inf], 2.0, np.ones((1000, 1000))])
def test_any_weight_shows_briefly(data):
    assert 100 < len(context().NDArrayWeight(data)._repr_html_()) < 2000


def test_showing_a_layer_computes_nothing():
    calls = []

    @operation(opaque=True)
    def noted(x):
        calls.append(x)
        return x

    hp = context(Adam)
    layer = np.sum(noted(hp.NDArrayWeight(np.ones(3), name="w") * 2))
    assert {"multiply(w, 2)", "noted(%1)", "float64[3]"} <= set(Page(layer).texts)
    assert "noted" in draw(layer)
    assert (calls, hp.step) == ([], 0)


def test_numbers_show_as_they_were_written():
    layer = (context().DoubleWeight(1.0, name="w") - 0.25) ** 3
    assert {"subtract(w, 0.25)", "power(%1, 3)"} <= set(Page(layer).texts)
    assert {"0.25", "3"} <= set(ElementTree.fromstring(draw(layer)).itertext())


def test_a_long_table_loses_its_middle():
    layer = context().DoubleWeight(1.0)
    for _ in range(5000):
        layer = -layer
    assert {"%1", "… 4,970 more", "%5000"} <= set(Page(layer).texts)
    with pytest.raises(ArgumentError, match="5,001 nodes"):
        draw(layer)


def test_models_and_histories_show_as_tables():
    assert {"0.weight", "float32[4, 5]", "20"} <= set(Page(classifier(context())).texts)
    history = History(loss=[0.5, 0.25], val_loss=[1.0, 0.123456])
    assert Page(history).texts[-3:] == ["2", "0.25", "0.1235"]


def test_users_text_stays_text():
    class Titled(Weights):
        title: str = "<script>"

    hp, model = context(Titled), nn.Model()
    weight = hp.DoubleWeight(1.0, name=HOSTILE)
    model.parts = {HOSTILE: weight}
    for shown in (hp, weight, weight + 1, model, History({HOSTILE: [1.0]})):
        page = Page(shown)
        assert "script" not in page.tags
        assert any(("<script>" if shown is hp else HOSTILE) in text for text in page.texts)
    assert HOSTILE in ElementTree.fromstring(draw(weight + 1)).itertext()


def test_drawing_without_graphviz_says_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "pygraphviz", None)
    with pytest.raises(ImportError, match="pip install pygraphviz"):
        draw(context().DoubleWeight(1.0))


@pytest.fixture
def shell(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "__main__", sys.modules["__main__"])
    monkeypatch.delenv("VIRTUAL_ENV", raising=False)  # IPython warns if another one is active.
    config = Config({"HistoryManager": {"enabled": False}})
    shell = InteractiveShell.instance(config=config, ipython_dir=str(tmp_path))
    run(shell, "from dlplugins import *\nfrom plugins_contrib import *")
    yield shell
    shell.restore_sys_module_state()
    InteractiveShell.clear_instance()


def run(shell, cell):
    done = shell.run_cell(cell)
    done.raise_error()
    return done.result


@pytest.mark.parametrize("use_jedi", [True, False])
def test_completion_on_a_context(shell, use_jedi):
    run(shell, "hp = Factory(Builtins, Adam).new()")
    shell.Completer.use_jedi = use_jedi
    with provisionalcompleter():
        offered = {each.text.split(".")[-1] for each in shell.Completer.completions("hp.", 3)}
    assert {"beta1", "learning_rate", "Dense", "NDArrayWeight", "Trainer", "group"} <= offered


SCALED = """
class Scaled(LearningRate):
    power: int = 1

    class Optimizer:
        @fusible
        def delta(self):
            return {} * super().delta()
"""
TRAIN = """
hp = Factory(Builtins, {}).new(learning_rate=1.0, machine="native")
w = hp.DoubleWeight(0.0)
w.train()
w.data
"""


def test_a_plugin_redefined_in_a_cell_takes_effect_and_old_contexts_keep_theirs(shell):
    assert run(shell, SCALED.format(2) + TRAIN.format("Scaled")) == -2
    run(shell, "old = w")
    assert run(shell, SCALED.format(5) + TRAIN.format("Scaled")) == -5
    assert run(shell, "old.train()\nold.data") == -4


def test_a_plugin_that_extends_an_earlier_definition_says_which_cell_to_run(shell):
    run(shell, SCALED.format(2) + "class Child(Scaled): pass")
    with pytest.raises(CompositionError, match="Run the cell that defines Child again"):
        run(shell, SCALED.format(5) + TRAIN.format("Scaled, Child"))
    assert run(shell, "class Child(Scaled): pass" + TRAIN.format("Scaled, Child")) == -5


def test_the_live_plot_starts_at_once_and_ends_with_the_last_step(shell):
    run(
        shell, "hp = Factory(Builtins, Adam, LivePlot).new(plot_seconds=60)\nw = hp.DoubleWeight(9)"
    )
    for steps, total in ((2500, "2,500"), (10, "2,510")):
        with capture_output() as shown:
            run(shell, f"for _ in range({steps}): (w * w).train()")
        first, last = shown.outputs
        assert (first.update, last.update, first.transient) == (False, True, last.transient)
        assert last.data["text/plain"] == f"The loss over {total} steps"
        assert last.data["image/png"].startswith(b"\x89PNG")
    assert len(run(shell, "hp._live_plot._sums")) <= 1000


def test_in_a_notebook_the_progress_bar_is_no_error_output(shell, capsys):
    shell.kernel = object()
    hp = context(Adam, machine="numpy")
    hp.Trainer(classifier(hp), nn.cross_entropy).fit([batch()], 2)
    shown = capsys.readouterr()
    assert ("epoch 2/2" in shown.out, shown.err) == (True, "")


def test_outside_a_notebook_the_live_plot_shows_nothing_and_pickles(capsys):
    hp = context(Adam, LivePlot)
    hp.Trainer(classifier(hp), nn.cross_entropy).fit([batch()], 2, [batch(1)], progress=False)
    assert pickle.loads(pickle.dumps(hp)).step == 2
    assert capsys.readouterr() == ("", "")


def test_an_error_names_the_cell_that_built_the_layer(shell):
    run(
        shell,
        "import numpy as np; hp = Factory(Builtins, Adam).new()\nroot = np.sqrt(hp.DoubleWeight(-1.0))",
    )
    assert "Cell In[1]:2: root = " in str(run(shell, "attempt(root.train).failure()"))
