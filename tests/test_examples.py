import runpy
from pathlib import Path

from tests.hub import require_hub

EXAMPLES = Path(__file__).parents[1] / "examples"


def test_digits_reaches_97_percent(capsys):
    accuracy = runpy.run_path(str(EXAMPLES / "digits.py"))["main"]()
    assert accuracy >= 0.97
    assert "machine: native" in capsys.readouterr().out


def run(name, **options):
    return runpy.run_path(str(EXAMPLES / f"{name}.py"))["main"](**options)


def test_the_physics_informed_network_matches_the_exact_solution():
    assert run("pinn") < 5e-3


def test_the_cnn_reaches_96_percent():
    assert run("mnist_cnn", epochs=6) >= 0.96


def test_a_pretrained_resnet_learns_digits_in_one_short_epoch():
    require_hub()
    assert run("fine_tune", epochs=1, digits=1500) > 0.8


def test_the_sequence_model_learns_to_reverse():
    assert run("seq2seq", epochs=4) > 0.95


def test_both_character_models_beat_letter_frequencies(capsys):
    assert max(run("characters", epochs=2, characters=60_000).values()) < 2.8
    assert capsys.readouterr().out.count("nats a character") == 2


def test_the_vae_plots_its_digits(tmp_path):
    assert run("vae", epochs=3, picture=tmp_path / "vae.png") < 220
    assert (tmp_path / "vae.png").read_bytes().startswith(b"\x89PNG")


def test_the_gan_forges_several_digits(tmp_path):
    assert (run("gan", epochs=150, picture=tmp_path / "gan.png") > 20).sum() >= 7
