"""scikit-learn's contenders."""

import warnings

from sklearn.exceptions import ConvergenceWarning

# Every fit here is meant to stop at its last epoch.
warnings.simplefilter("ignore", ConvergenceWarning)
