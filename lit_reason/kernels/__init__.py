"""C++ kernels for LoRA on a CPU, each with a thin Python face."""
