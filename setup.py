"""Puts agent/, csrc/ and generated/ inside the package, so that the wheel installs one top-level name."""

from setuptools import find_packages, setup

NESTED = {f"justgoal_kernels.{folder}": folder for folder in ("agent", "csrc", "generated")}

setup(
    packages=[
        *find_packages(include=["justgoal_kernels*"]),
        *NESTED,
        *(f"justgoal_kernels.agent.{name}" for name in find_packages("agent")),
    ],
    package_dir={"justgoal_kernels": "justgoal_kernels", **NESTED},
    include_package_data=False,
    package_data={
        "justgoal_kernels": ["py.typed", "prebuilt/binaries/*"],
        "justgoal_kernels.gate": ["*.cu"],
        "justgoal_kernels.migration": ["*.zip"],
        "justgoal_kernels.csrc": ["*.cuh"],
        "justgoal_kernels.generated": ["*/*/*.py", "*/*/*.cu", "*/*/*.cuh", "*/*/*.json"],
    },
)
