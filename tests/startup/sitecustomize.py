"""Runs first in each Python that a test starts, so that it has the Metal back end that the tests' own process has.

It waits for edgespec's back ends to be imported, since some tests check that a command does not import MLX.
"""

import sys
from importlib.machinery import PathFinder
from pathlib import Path


class Backends:
    def find_spec(self, name, path, target=None):
        if name != "edgespec.models.backends":
            return None
        spec = PathFinder.find_spec(name, path)
        run = spec.loader.exec_module

        def run_and_adjust(module):
            run(module)
            sys.path.insert(0, str(Path(__file__).parents[2]))
            from tests.metal import adjust_metal

            del sys.path[0]
            adjust_metal(module.BACKENDS)

        spec.loader.exec_module = run_and_adjust
        sys.meta_path.remove(self)
        return spec


sys.meta_path.insert(0, Backends())
