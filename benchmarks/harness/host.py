"""The hardware and the versions that a measurement belongs to."""

import os
import platform
import re
import subprocess
from importlib import metadata
from pathlib import Path

PACKAGES = (
    "dlplugins",
    "numpy",
    "llvmlite",
    "torch",
    "jax",
    "optax",
    "pytensor",
    "numba",
    "autograd",
    "scikit-learn",
    "transformers",
    "onnxruntime",
    "openvino",
)
VECTOR_EXTENSIONS = {"avx512f": "AVX-512", "avx2": "AVX2", "asimd": "NEON"}


def describe_host() -> str:
    versions = ", ".join(f"{package} {installed_version(package)}" for package in PACKAGES)
    return (
        f"- Hardware: {describe_processor()}, {usable_cores()} cores, {platform.system()}\n"
        f"- Versions: Python {platform.python_version()}, {versions}"
    )


def describe_gpu() -> str:
    query = ["nvidia-smi", "--query-gpu=name,driver_version", "--format=csv,noheader", "--id=0"]
    name, driver = subprocess.check_output(query, text=True).strip().split(", ")
    return f"- GPU: {name}, driver {driver}"


def describe_processor() -> str:
    path = Path("/proc/cpuinfo")
    details = path.read_text() if path.exists() else ""
    model = re.search(r"model name\s*: (.+)", details)
    name = model[1] if model else platform.machine()
    widest = next((label for flag, label in VECTOR_EXTENSIONS.items() if flag in details), None)
    return f"{name} with {widest}" if widest else name


def usable_cores() -> int | None:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()


def installed_version(package: str) -> str:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return "(not installed)"
