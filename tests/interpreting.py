"""A pytest plugin. Triton reads this when it is imported, which transformers may do at once."""

import os

import torch

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"
