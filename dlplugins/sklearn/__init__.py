"""scikit-learn estimators whose networks are trained by plugins."""

from dlplugins.core.errors import MissingExtraError
from dlplugins.core.extras import import_extra

_validation = import_extra("sklearn.utils.validation", "`dlplugins.sklearn`", "scikit-learn")
if not hasattr(_validation, "validate_data"):
    raise MissingExtraError(
        "`dlplugins.sklearn` needs scikit-learn 1.6 or newer: `pip install --upgrade scikit-learn`."
    )

from dlplugins.sklearn.estimators import Classifier, Regressor  # noqa: E402

__all__ = ["Classifier", "Regressor"]
