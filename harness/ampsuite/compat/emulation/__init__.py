"""CUDA's rules, applied to tensors that stay on the CPU. What runs here is never GPU evidence.

`policy` makes CPU autocast cast as the installed wheel's CUDA autocast would, by asking CUDA's own
dispatcher kernels. `devices` patches torch so that a script which asks for a GPU is told that it
has one. `emulated_cuda` applies both; the audit needs only the first.
"""

import contextlib
from collections.abc import Iterator

from ampsuite.compat.emulation.policy import cuda_policy


@contextlib.contextmanager
def emulated_cuda() -> Iterator[None]:
    """Inside, code that is written for a GPU runs on the CPU under CUDA's rules."""
    with cuda_policy():
        # Imported only now: the policy has refused the old releases, on which this import fails.
        from ampsuite.compat.emulation.devices import pretend_there_is_a_gpu

        with pretend_there_is_a_gpu():
            yield
