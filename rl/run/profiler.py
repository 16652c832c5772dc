"""`log.profile_step`: a trace of one step, for TensorBoard."""

import contextlib
import logging
from collections.abc import Iterator

import jax
from etils import epath


@contextlib.contextmanager
def profiled(workdir: epath.Path, is_wanted: bool) -> Iterator[None]:
    """A trace that cannot be written only warns. JAX would then refuse another, so the folder is tried first."""
    folder, options = workdir / "tensorboard", jax.profiler.ProfileOptions()
    options.python_tracer_level = 0  # Tracing every Python call would slow the host several times over.
    with contextlib.ExitStack() as stack:
        if is_wanted:
            with _warning_on_failure():
                folder.mkdir(exist_ok=True)
                jax.profiler.start_trace(str(folder), profiler_options=options)
                stack.callback(_warning_on_failure()(jax.profiler.stop_trace))
        yield


@contextlib.contextmanager
def _warning_on_failure() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        logging.getLogger(__name__).warning("The profiler's trace was not written; training goes on: %r", error)
