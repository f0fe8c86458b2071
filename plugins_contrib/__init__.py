"""Optional plugins, written on dlplugins' public names alone."""

from dlplugins import NanWatch
from plugins_contrib.adam import Adam
from plugins_contrib.dumping import Dumping
from plugins_contrib.learning_rate import LearningRate
from plugins_contrib.momentum import Momentum

__all__ = ["Adam", "Dumping", "LearningRate", "Momentum", "NanWatch"]
