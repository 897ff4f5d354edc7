"""Triton decides when it is first imported whether it compiles or interprets, and doctests import every module."""

import os

import pytest
import torch

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"
os.environ["AWS_EC2_METADATA_DISABLED"] = "true"


@pytest.fixture(scope="session", autouse=True)
def _own_cache(tmp_path_factory):
    os.environ["MAPPER_CACHE"] = str(tmp_path_factory.mktemp("cache"))
