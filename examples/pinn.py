"""Solves a damped oscillator's equation with a physics-informed network.

    u'' + 2 DAMPING u' + (DAMPING**2 + FREQUENCY**2) u = 0,    u(0) = 1,    u'(0) = 0

The network never sees the solution: its loss is how far it is from obeying the equation.
"""

import time
from typing import Any

import numpy as np

from dlplugins import Builtins, Factory, grad, nn, symbolic
from plugins_contrib import Adam

DAMPING, FREQUENCY = 1.0, 2 * np.pi
STIFFNESS = DAMPING**2 + FREQUENCY**2
STEPS, POINTS, WIDTH = 10_000, 64, 32


def exact(t: np.ndarray) -> np.ndarray:
    angle = FREQUENCY * t
    return np.exp(-DAMPING * t) * (np.cos(angle) + DAMPING / FREQUENCY * np.sin(angle))


def main() -> float:
    hp = Factory(Builtins, Adam).new(learning_rate=0.01, seed=0)
    network = nn.Sequential(
        hp.Dense(1, WIDTH), nn.tanh, hp.Dense(WIDTH, WIDTH), nn.tanh, hp.Dense(WIDTH, 1)
    )

    def solution(t: Any) -> Any:
        """Meets both initial conditions, whatever the weights are."""
        return 1 + np.tanh(3 * t) ** 2 * network(4 * t - 2)

    @symbolic
    def step(t: Any) -> Any:
        u = solution(t)
        # Each `u` depends on its own `t` alone, so the gradient of their sum is each one's slope.
        velocity = grad(u.sum(), t)
        acceleration = grad(velocity.sum(), t)
        residual = (acceleration + 2 * DAMPING * velocity) / STIFFNESS + u
        return np.mean(residual**2).train()

    train = step.compile()
    points = np.linspace(0, 1, POINTS, dtype=np.float32)[:, None]
    start = time.perf_counter()
    for rate in np.geomspace(1e-2, 1e-4, STEPS):
        hp.learning_rate = float(rate)
        loss = train(points)
    seconds = time.perf_counter() - start

    t = np.linspace(0, 1, 1001)[:, None]
    error = float(np.abs(solution(t).predict() - exact(t)).max())
    print(
        f"{STEPS} steps in {seconds:.2f} s, compilation included; mean squared residual {loss:.1e}"
    )
    print(f"largest error against the exact solution: {error:.1e}")
    return error


if __name__ == "__main__":
    main()
