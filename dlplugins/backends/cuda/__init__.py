"""The machine for NVIDIA GPUs. Only `gpu.py` imports CuPy, so PTX can be made without one."""
