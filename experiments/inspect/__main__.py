"""`python -m experiments.inspect`.

This folder has no `__init__.py`, or it would hide Python's own `inspect` from a command that is run by its path.
"""

from experiments import cli
from experiments.inspection.command import main

cli.run(main)
