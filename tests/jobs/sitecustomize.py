"""MXNet imports SciPy and scikit-learn if it can, which would be half of a job's start-up."""

import sys

sys.modules.update(scipy=None, sklearn=None)
