"""Runs a plan whose integers are linear in the length of a cache."""

import ctypes
import struct
import threading
from typing import Any

from ...runtime.definition import Tensors
from ...runtime.driver import Executable
from ...runtime.plan import Param, Plan, launches
from ...runtime.selection import Runner


class GrowingExecutable(Executable):
    """Each linear parameter has eight bytes of one table. A 32-bit one reads the lower four."""

    def __init__(self, plan: Plan, device: int) -> None:
        self._linear = [param for step in launches(plan) for param in step["params"] if param[0] == "linear"]
        self._integers = ctypes.create_string_buffer(8 * len(self._linear))
        self._filling = threading.Lock()
        super().__init__(plan, device)

    def _address(self, param: Param) -> int:
        if param[0] == "linear":
            return ctypes.addressof(self._integers) + 8 * self._linear.index(param)
        return super()._address(param)

    def at(self, length: int) -> Runner:
        values = struct.pack(f"{len(self._linear)}q", *(start + slope * length for _, _, start, slope in self._linear))
        integers, filling, run = self._integers, self._filling, self.run

        def runner(tensors: Tensors, numbers: Any = ()) -> Any:
            with filling:
                integers.raw = values
                return run(tensors)

        return runner
