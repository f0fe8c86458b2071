"""Optional plugins, written on dlplugins' public names alone."""

from dlplugins import Cuda, DataParallel, GradientAccumulation, NanWatch
from plugins_contrib.adam import Adam, AdaMax, AdamW
from plugins_contrib.adaptive import Adagrad, RMSProp
from plugins_contrib.averaging import WeightAverage
from plugins_contrib.barzilai_borwein import BarzilaiBorwein
from plugins_contrib.clipping import ClipByGlobalNorm, ClipByValue
from plugins_contrib.dumping import Dumping
from plugins_contrib.kfac import KFAC
from plugins_contrib.langevin import Langevin
from plugins_contrib.lbfgs import LBFGS
from plugins_contrib.learning_rate import LearningRate
from plugins_contrib.lion import Lion
from plugins_contrib.live_plot import LivePlot
from plugins_contrib.lora import LoRA
from plugins_contrib.momentum import Momentum
from plugins_contrib.muon import Muon
from plugins_contrib.penalties import L1, L2
from plugins_contrib.plateaus import EarlyStopping, ReduceOnPlateau
from plugins_contrib.precision import MixedPrecision, Quantized
from plugins_contrib.pretrained import Pretrained
from plugins_contrib.schedule_free import ScheduleFree
from plugins_contrib.schedules import CosineDecay, StepDecay, WarmUp
from plugins_contrib.shampoo import Shampoo
from plugins_contrib.sharpness import SharpnessAware
from plugins_contrib.soap import SOAP
from plugins_contrib.sophia import Sophia
from plugins_contrib.tensorboard import TensorBoard

__all__ = [
    "KFAC",
    "L1",
    "L2",
    "LBFGS",
    "SOAP",
    "AdaMax",
    "Adagrad",
    "Adam",
    "AdamW",
    "BarzilaiBorwein",
    "ClipByGlobalNorm",
    "ClipByValue",
    "CosineDecay",
    "Cuda",
    "DataParallel",
    "Dumping",
    "EarlyStopping",
    "GradientAccumulation",
    "Langevin",
    "LearningRate",
    "Lion",
    "LivePlot",
    "LoRA",
    "MixedPrecision",
    "Momentum",
    "Muon",
    "NanWatch",
    "Pretrained",
    "Quantized",
    "RMSProp",
    "ReduceOnPlateau",
    "ScheduleFree",
    "Shampoo",
    "SharpnessAware",
    "Sophia",
    "StepDecay",
    "TensorBoard",
    "WarmUp",
    "WeightAverage",
]
