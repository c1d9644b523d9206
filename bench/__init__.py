"""Comparisons with peers. Not installed; run from a checkout."""

import os

# waits.py forks, so an import that asks whether there is a GPU must not start the driver.
os.environ.setdefault("PYTORCH_NVML_BASED_CUDA_CHECK", "1")
