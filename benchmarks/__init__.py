"""Speed and memory benchmarks. Run them from the root of the checkout, as `python -m benchmarks.speed`."""

import os

# Libraries ask whether there is a GPU when they are imported, and the usual check makes CUDA unusable after a fork.
os.environ.setdefault("PYTORCH_NVML_BASED_CUDA_CHECK", "1")
os.environ.setdefault("HF_HUB_OFFLINE", "1")
