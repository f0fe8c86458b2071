"""`dlplugins.tf1`, in each mode of differentiation."""

from functools import partial

import numpy as np

import dlplugins.tf1 as tf
from benchmarks.harness.calling import Call
from benchmarks.suites.modes import Regression


def descent(task: Regression, mode: str) -> Call:
    x, y = map(tf.constant, task.data())
    weights = tf.Variable(np.zeros((task.parameters, 1)))
    cost = tf.reduce_mean((tf.sigmoid(tf.matmul(x, weights)) - y) ** 2)
    descend = tf.train.GradientDescentOptimizer(learning_rate=10.0).minimize(cost, mode=mode)
    session = tf.Session()
    session.run(tf.global_variables_initializer())
    return lambda: session.run([descend, cost])[1]


forward = partial(descent, mode="forward")
reverse = partial(descent, mode="reverse")
