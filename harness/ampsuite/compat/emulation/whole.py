"""All of the emulation at once."""

import contextlib
from collections.abc import Iterator

from ampsuite.compat.emulation.policy import cuda_policy


@contextlib.contextmanager
def emulated_cuda() -> Iterator[None]:
    """Inside, code that is written for a GPU runs on the CPU under CUDA's rules."""
    with cuda_policy():
        # Only now, since that has refused the releases which lack the names that these need.
        from ampsuite.compat import device_entry_points
        from ampsuite.compat.emulation import device, tensors, training
        from ampsuite.compat.emulation.patches import StandIns

        device_entry_points.show_the_compiler_the_originals()
        with StandIns() as stand_ins:
            for part in (tensors, device, training):
                part.install(stand_ins)
            yield
