"""All that touches torch's insides: what differs between releases, and every private torch name.

The rest of the code is written against one spelling (`api`), and a test keeps private names out of
it, so a new release that moves something is dealt with here. `state` saves and restores torch's
global settings, `patching` wraps its functions, and `tolerances` says when two tensors agree.
`shim` runs old releases' CUDA-only scaler on the CPU, and `emulation` applies CUDA's rules to CPU
tensors. It needs only torch and the standard library.
"""
