"""CUDA's rules, applied to tensors that stay on the CPU. What runs here is never GPU evidence."""
