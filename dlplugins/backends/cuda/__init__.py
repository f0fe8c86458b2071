"""The backend for NVIDIA GPUs: `schedule` makes launches, `kernels` and `ptx` compile them, and
`executable` replays them as a graph. Only `gpu` imports CuPy, so PTX can be made with no GPU.
"""
