"""A contender that goes wrong in the way that its case's shape is named."""

import os
import pathlib
import time

from moe_jax.bench.results import Measurement


class Faulty:
    packages = ()
    device_is_lost = False

    def __init__(self, folder="."):
        self.tried = pathlib.Path(folder, "tried")

    def prepare(self, cases):
        if cases[0].shape.name == "does not compile":
            raise RuntimeError("no compiler")
        if cases[0].shape.name == "never fits":
            raise RuntimeError("CUDA out of memory")
        if cases[0].shape.name == "fits later" and not self.tried.exists():
            self.tried.touch()
            raise RuntimeError("CUDA out of memory")

    def measure(self, case):
        self.use_device()
        match case.shape.name:
            case "raises":
                raise ArithmeticError("wrong answer")
            case "faults":
                self.device_is_lost = True
                self.use_device()
            case "crashes":
                os._exit(7)
            case "hangs":
                time.sleep(60)
        return Measurement(microseconds=case.tokens)

    def device_name(self):
        return "a stand-in"

    def use_device(self):
        if self.device_is_lost:
            raise RuntimeError("illegal address")
