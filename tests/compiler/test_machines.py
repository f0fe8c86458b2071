"""Threads, blocks and code suit the system. `make test-arm` and `make test-windows` run these too."""

import ctypes
import os
import platform
import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
from llvmlite import binding

from dlplugins import DeviceError, explain
from dlplugins.backends.cpu import availability, caches, pool, processors
from dlplugins.backends.cpu.arm import is_arm
from dlplugins.backends.cpu.caches import Caches, Reported
from dlplugins.backends.cpu.jit import MachineCode, support_code
from dlplugins.backends.cpu.target import host
from plugins_contrib import Adam
from tests.helpers import context
from tests.robustness.support import linux_only, output_of
from tests.robustness.test_concurrency import wide_losses

K, M = 1 << 10, 1 << 20


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(f"{text}\n")


def on_a_large_host(patch, folder, quotas, allowed=range(64)):
    """It has 32 cores of two hyperthreads. The process is in the cgroup `pod/job`."""
    from proclimits import _cgroup, clear_cache

    is_first_version = any("cfs" in name for name in quotas)
    group, kind = ("4:cpu", "cgroup cgroup rw,cpu") if is_first_version else ("0:", "cgroup2 x rw")
    system = {
        "cgroup": f"{group}:/pod/job",
        "mountinfo": f"30 20 0:26 / {folder}/groups rw - {kind}",
        "online": "0-63",
        **{f"cpu{n}/topology/thread_siblings_list": f"{n % 32},{n % 32 + 32}" for n in range(64)},
    }
    write(folder, system)
    write(folder / "groups", quotas)
    patch.setattr(_cgroup, "_PROC_SELF_CGROUP", folder / "cgroup")
    patch.setattr(_cgroup, "_PROC_SELF_MOUNTINFO", folder / "mountinfo")
    patch.setattr(_cgroup, "_SYS_CPU_ONLINE", folder / "online")
    patch.setattr(processors, "_SYSFS", folder)
    patch.setattr(os, "sched_getaffinity", lambda _: set(allowed))
    patch.delenv("OMP_NUM_THREADS", raising=False)
    clear_cache()


def quota(own, above="max"):
    return {"pod/job/cpu.max": f"{own} 100000", "pod/cpu.max": f"{above} 100000"}


FIRST_VERSION = {"pod/job/cpu.cfs_quota_us": 150000, "pod/job/cpu.cfs_period_us": 50000}
HOSTS = {
    "no quota": (quota("max"), range(64), None, 32),
    "two processors' worth": (quota(200000), range(64), None, 2),
    "two and a half": (quota(250000), range(64), None, 2),
    "a tenth": (quota(10000), range(64), None, 1),
    "a tighter one above": (quota(800000, 400000), range(64), None, 4),
    "cgroup 1": (FIRST_VERSION, range(64), None, 3),
    "both halves of two cores": (quota("max"), [0, 1, 32, 33], None, 2),
    "a half of each of four": (quota("max"), range(4), None, 4),
    "hyperthreads on request": (quota("max"), [0, 1, 32, 33], "8", 4),
    "fewer on request": (quota(400000), range(64), "3,1", 3),
    "no more than the quota on request": (quota(400000), range(64), "16", 4),
    "a request that is no number": (quota(400000), range(64), "many", 4),
}


@linux_only
@pytest.mark.parametrize(("quotas", "allowed", "asked", "threads"), HOSTS.values(), ids=HOSTS)
def test_threads_follow_the_cores_and_the_quota(tmp_path, quotas, allowed, asked, threads):
    with pytest.MonkeyPatch.context() as patch:
        on_a_large_host(patch, tmp_path, quotas, allowed)
        if asked:
            patch.setenv("OMP_NUM_THREADS", asked)
        found = processors.thread_count()
    processors.proclimits.clear_cache()
    assert found == threads


UNDER_A_QUOTA = """
import os, pathlib, pytest, sys
from tests.compiler.test_machines import on_a_large_host, pool, quota, wide_losses

on_a_large_host(pytest.MonkeyPatch(), pathlib.Path(sys.argv[1]), quota(1600000))
before = set(os.listdir("/proc/self/task"))
pool.launches()
print(len(set(os.listdir("/proc/self/task")) - before) + 1)
print([wide_losses("native") for _ in range(5)])
"""


@linux_only
def test_the_pool_keeps_to_a_quota_and_sixteen_threads_give_the_same_bits(tmp_path):
    assert output_of(UNDER_A_QUOTA, tmp_path) == ["16", str([wide_losses("native")] * 5)]


def test_caches_are_read_as_linux_writes_them(tmp_path):
    described = [
        ("Data", 1, "32K", "00000001,00000001"),
        ("Instruction", 1, "64K", "00000001,00000001"),
        ("Unified", 2, "1280K", "00000001,00000001"),
        ("Unified", 3, "55296K", "ffffffff,ffffffff"),
    ]
    for at, values in enumerate(described):
        names = "type", "level", "size", "shared_cpu_map"
        write(tmp_path / f"index{at}", dict(zip(names, values, strict=True)))
    assert caches.summarised(caches.from_sysfs(tmp_path)) == (32 * K, 1280 * K, 54 * M)
    (tmp_path / "index2" / "size").unlink()
    assert caches.summarised(caches.from_sysfs(tmp_path)) == Caches()


def test_cores_that_share_a_second_level_divide_it():
    apple = {"l1dcachesize": 128 * K, "l2cachesize": 12 * M}
    apple |= dict.fromkeys(["logicalcpu", "physicalcpu", "cpusperl2"], 4)
    reported = caches.from_sysctl(lambda name: apple.get(name.removeprefix("hw.perflevel0."), 0))
    assert caches.summarised(reported) == (128 * K, 3 * M, 12 * M)
    assert caches.summarised(caches.from_sysctl(lambda name: 0)) == Caches()


def test_unlikely_caches_are_bounded():
    claimed = [Reported(1, K, 1), Reported(2, 64 * M, 1), Reported(3, 1024 * M, 2)]
    assert caches.summarised(claimed) == (16 * K, 4 * M, 64 * M)


@pytest.mark.parametrize(
    ("triple", "cpu", "instructions"),
    [
        ("aarch64-unknown-linux-gnu", "cortex-a72", ["isb", "ldar", "stlr", "ldaxr", "stlxr"]),
        ("arm64-apple-darwin", "apple-m1", ["isb", "ldar", "stlr", "ldaddal"]),
        ("x86_64-pc-windows-msvc", "haswell", ["pause", "lock"]),
    ],
)
def test_the_pool_and_the_profiler_compile_for_other_systems(triple, cpu, instructions):
    """Emulators hide weak ordering. And a process may read Arm's timer, but not its cycles."""
    binding.initialize_all_targets()
    binding.initialize_all_asmprinters()
    ticks = "define i64 @ticks() { %now = call i64 @llvm.readcyclecounter() ret i64 %now }"
    module = binding.parse_assembly(pool.pool_ir(host()._replace(triple=triple)) + ticks)
    text = binding.Target.from_triple(triple).create_target_machine(cpu).emit_assembly(module)
    assert set(re.findall(r"\w+", text)) >= {
        *instructions,
        "CNTVCT_EL0" if is_arm(triple) else "rdtsc",
    }


@pytest.mark.skipif(platform.machine() != "aarch64", reason="needs Arm Linux")
def test_arms_dot_instructions_are_those_that_the_kernel_lists():
    listed = re.search(r"Features.*", Path("/proc/cpuinfo").read_text())[0].split()
    for ours, kernels in {"dotprod": "asimddp", "i8mm": "i8mm", "bf16": "bf16"}.items():
        assert f"{'+' if kernels in listed else '-'}{ours}" in host().features.split(",")


def test_the_profiler_has_a_counter_to_read():
    model = context(Adam, machine="native").Dense(64, 64)
    report = explain(model(np.ones((64, 64), np.float32)).sum(), profile=True)
    times = [float(each.replace(",", "")) for each in re.findall(r"([\d,.]+) us", report)]
    assert max(times[1:]) > 0


def test_a_frame_may_be_larger_than_a_page():
    """Windows grows a stack only as each page is touched, which takes a call to its runtime."""
    ir = """define i64 @deep() {
      %frame = alloca [200000 x i8], align 64
      store volatile i64 7, ptr %frame
      %found = load volatile i64, ptr %frame
      ret i64 %found
    }"""
    code = MachineCode([support_code(ir)], host())
    with ThreadPoolExecutor(1) as fresh:
        assert fresh.submit(ctypes.CFUNCTYPE(ctypes.c_int64)(code.address("deep"))).result() == 7


@pytest.mark.parametrize("machine", ["native", "auto"])
def test_without_executable_memory_the_error_says_why_and_nothing_changes(machine):
    w = context(Adam, machine=machine).DoubleWeight(1.0)
    refusal = OSError(13, "cannot allocate executable memory.")
    availability.require_native_code.cache_clear()
    with (
        mock.patch.object(binding, "check_jit_execution", side_effect=refusal),
        pytest.raises(DeviceError, match=r'executable memory\. Pass `machine="numpy"`'),
    ):
        for _ in range(20):
            before = w.data
            (w * w).train()
    assert w.data == before


WITHOUT_LLVM = """
import sys
sys.modules["llvmlite"] = None
from dlplugins import Builtins, DeviceError, Factory
from plugins_contrib import Adam

for machine in ("numpy", "native"):
    w = Factory(Builtins, Adam).new(machine=machine).DoubleWeight(1.0)
    try:
        print(len([(w * w).train() for _ in range(20)]))
    except DeviceError as error:
        print(error)
"""


def test_without_llvm_the_interpreter_still_trains():
    steps, error = output_of(WITHOUT_LLVM)
    assert steps == "20"
    assert re.search(r'llvmlite.*machine="numpy"', error)
