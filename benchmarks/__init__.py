"""`make bench`. Each figure is a ratio to a reference that is measured in the same run."""

import os

os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # Every process that a benchmark starts inherits this.
