"""Triton decides when it is first imported whether it compiles or interprets, and doctests import every module."""

import os

import torch

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"
