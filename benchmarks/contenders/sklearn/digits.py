"""scikit-learn's `MLPClassifier`, in float32."""

from sklearn.neural_network import MLPClassifier

from benchmarks.harness.calling import Call
from benchmarks.suites.digits import EPOCHS, MODEL, Digits
from benchmarks.tasks.workloads import LEARNING_RATE


def fit_digits(task: Digits) -> Call:
    (x, y), layers = task.data(), MODEL.initial_layers()
    classifier = MLPClassifier(
        hidden_layer_sizes=MODEL.widths[1:-1],
        alpha=0,
        batch_size=MODEL.batch_size,
        learning_rate_init=LEARNING_RATE,
        max_iter=EPOCHS,
        n_iter_no_change=2**31,
        shuffle=False,
        warm_start=True,
    )
    # It has no weights to replace until it has been fitted.
    classifier.fit(x, y)

    def fit() -> tuple[float, ...]:
        classifier.coefs_ = [weight.copy() for weight, _ in layers]
        classifier.intercepts_ = [bias.copy() for _, bias in layers]
        return tuple(classifier.fit(x, y).loss_curve_[-EPOCHS:])

    return fit
