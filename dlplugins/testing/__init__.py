"""Checks for your own operations and plugins. The project's tests use the same ones."""

from dlplugins.testing.gradients import GradientMismatchError, check_gradients
from dlplugins.testing.plugins import PluginCheckError, check_plugin

__all__ = ["GradientMismatchError", "PluginCheckError", "check_gradients", "check_plugin"]
