"""What is drawn at random, beside PyTorch's draws. The generators differ, so statistics are compared."""

import numpy as np

from dlplugins import nn
from tests.helpers import context
from tests.references.comparison import Comparison

COMPARISONS = []
OUTPUTS, INPUTS = 600, 200


def compare(name, ours, theirs, subjects, rtol):
    def seeded(torch):
        with torch.random.fork_rng([]), torch.no_grad():
            torch.manual_seed(0)
            return theirs(torch)

    COMPARISONS.append(Comparison(name, ours, seeded, subjects, rtol, atol=0))


def spread(data):
    """Together these tell the scale, a shift, and uniform numbers from normal ones."""
    data = np.asarray(data, float)
    return [np.quantile(data, [0.15, 0.85]), np.sqrt(np.mean(data**2))]


def initialiser(name, arguments, their_name, **options):
    def ours(machine):
        init = getattr(nn.init, name)(*arguments)
        return {name: spread(context(machine=machine).weight((INPUTS, OUTPUTS), init).data)}

    def theirs(torch):
        fill = getattr(torch.nn.init, their_name)
        return {name: spread(fill(torch.empty(OUTPUTS, INPUTS), **options).numpy())}

    compare(f"init.{name}", ours, theirs, (f"init.{name}",), rtol=0.03)


initialiser("constant", [2], "constant_", val=2)
initialiser("uniform", [1, 6], "uniform_", a=1, b=6)
initialiser("normal", [5, 2], "normal_", mean=5, std=2)
initialiser("truncated_normal", [5, 2, 4, 8], "trunc_normal_", mean=5, std=2, a=4, b=8)
initialiser("orthogonal", [2], "orthogonal_", gain=2)
for law in ("uniform", "normal"):
    initialiser(f"glorot_{law}", [3], f"xavier_{law}_", gain=3)
    initialiser(f"he_{law}", [], f"kaiming_{law}_", nonlinearity="relu")
    initialiser(f"lecun_{law}", [], f"kaiming_{law}_", nonlinearity="linear")


def our_bounds(machine):
    model = context(machine=machine).MultiHeadAttention(128, 2)
    return {"bounds": [model.key.weight.data.max(), model.output.weight.data.max()]}


def their_bounds(torch):
    module = torch.nn.MultiheadAttention(128, 2)
    return {"bounds": [x.max().numpy() for x in (module.in_proj_weight, module.out_proj.weight)]}


compare("the start of MultiHeadAttention", our_bounds, their_bounds, (), rtol=0.01)

ONES = np.ones(100_000, np.float32)


def dropped(in_training, in_inference):
    return {
        "levels in training": [np.unique(in_training)],
        "share dropped": [np.mean(in_training == 0)],
        "levels in inference": [np.unique(in_inference)],
    }


def our_dropout(machine):
    out = context(machine=machine).Dropout(0.3)(ONES)
    return dropped(out.predict(training=True), out.predict())


def their_dropout(torch):
    module, x = torch.nn.Dropout(0.3), torch.tensor(ONES)
    return dropped(module(x).numpy(), module.eval()(x).numpy())


compare("Dropout", our_dropout, their_dropout, ("Dropout",), rtol=0.03)
