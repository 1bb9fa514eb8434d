"""The devices that a sweep may use, found without torch."""

import os
import platform
import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import pynvml

from attnbench._model.cell import Value
from attnbench._model.errors import InputError

_GPU_DETAILS: dict[str, Callable[["Device"], Value]] = {
    "driver": lambda _: pynvml.nvmlSystemGetDriverVersion(),
    "memory_mib": lambda gpu: pynvml.nvmlDeviceGetMemoryInfo(gpu.handle()).total >> 20,
    "power_limit_w": lambda gpu: pynvml.nvmlDeviceGetEnforcedPowerLimit(gpu.handle()) // 1000,
    "memory_mhz": lambda gpu: pynvml.nvmlDeviceGetClockInfo(gpu.handle(), pynvml.NVML_CLOCK_MEM),
}


@dataclass(frozen=True)
class Device:
    """The CPU, or one GPU. A process that works on a GPU sees that one alone, as "cuda"."""

    name: str
    index: int | None = None  # among the visible GPUs, in PCI order
    uuid: str | None = None  # never written into a record

    @property
    def kind(self) -> str:
        return "cpu" if self.index is None else "cuda"

    @property
    def slug(self) -> str:
        """A short name for folders, such as cpu or h100."""
        if self.index is None:
            return "cpu"
        words = re.findall(r"[a-z0-9]+", self.name.lower())
        return next((word for word in words if re.search(r"\d", word)), "cuda")

    @property
    def environment(self) -> dict[str, str]:
        """What a child process needs in its environment to work on this device."""
        return {"CUDA_VISIBLE_DEVICES": self.uuid} if self.uuid else {}

    def details(self) -> dict[str, Value]:
        found: dict[str, Value] = {"cores": cores(), "system": f"{platform.system()} {_machine()}"}
        if self.uuid:
            found["host_cpu"] = cpu().name
            for name, ask in _GPU_DETAILS.items():
                with suppress(pynvml.NVMLError):  # each may be unsupported on its own
                    found[name] = ask(self)
        return found

    def handle(self) -> Any:
        _nvml_ready()
        return pynvml.nvmlDeviceGetHandleByUUID(self.uuid)


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


@cache
def cpu() -> Device:
    with suppress(OSError):
        if found := re.search(r"^model name\s*: (.+)", Path("/proc/cpuinfo").read_text(), re.M):
            return Device(found[1].strip())
    return Device(f"{_machine()} CPU")


def gpus() -> list[Device]:
    """The GPUs that CUDA_VISIBLE_DEVICES leaves. As in CUDA, a bad entry hides those after it."""
    if not _nvml_ready():
        return []
    present = []
    for index in range(pynvml.nvmlDeviceGetCount()):
        with suppress(pynvml.NVMLError):  # the count includes GPUs that are lost or forbidden
            handle = pynvml.nvmlDeviceGetHandleByIndex(index)
            present.append((pynvml.nvmlDeviceGetName(handle), pynvml.nvmlDeviceGetUUID(handle)))
    listed = os.environ.get("CUDA_VISIBLE_DEVICES")
    entries = [str(i) for i in range(len(present))] if listed is None else listed.split(",")
    visible: list[Device] = []
    for entry in map(str.strip, entries):
        matches = [
            found
            for index, found in enumerate(present)
            if entry == str(index) or (entry.startswith("GPU-") and found[1].startswith(entry))
        ]
        if entry.startswith("MIG-"):
            matches = [("NVIDIA MIG instance", entry)]
        if len(matches) != 1:
            break
        visible.append(Device(matches[0][0], len(visible), matches[0][1]))
    return visible


def choose(typed: str | None) -> list[Device]:
    """The devices that --device names; by default the first GPU, or else the CPU."""
    if typed is None:
        return gpus()[:1] or [cpu()]
    names = [name.strip().lower() for name in typed.split(",")]
    if names == ["cpu"]:
        return [cpu()]
    visible, chosen = gpus(), []
    for name in names:
        if not (match := re.fullmatch(r"cuda(?::(\d{1,4}))?", name)):
            raise InputError(f"--device {typed}: write cpu, cuda, or a list such as cuda:0,cuda:1")
        if (index := int(match[1] or 0)) >= len(visible):
            seen = f"only {len(visible)} visible" if visible else "no NVIDIA GPU is visible"
            raise InputError(f"--device {name}: {seen}. `attnbench doctor` lists the devices")
        chosen.append(visible[index])
    return list(dict.fromkeys(chosen))


def _machine() -> str:
    return platform.machine() or "unknown"


@cache
def _nvml_ready() -> bool:
    try:
        pynvml.nvmlInit()
    except pynvml.NVMLError:
        return False
    return True
