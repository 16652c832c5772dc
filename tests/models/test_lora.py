"""Merging adapters."""

import os
import subprocess
import sys

import pytest

from tests.helpers import ROOT


@pytest.mark.slow
def test_merging_adapters_traces_one_program_in_every_process():
    code = (
        "import jax, jax.numpy as jnp; from models import lora;"
        "base = {'layer': {name: {'weight': jnp.ones((n + 1, 2))} for n, name in enumerate('abcdefg')}};"
        "print(jax.make_jaxpr(lora.merge)(base, jax.eval_shape(lambda: lora.initialise(base, 1, jax.random.key(0)))))"
    )
    environments = ({**os.environ, "PYTHONHASHSEED": seed} for seed in "12")
    first, second = (subprocess.check_output([sys.executable, "-c", code], env=env, cwd=ROOT) for env in environments)
    assert first == second
