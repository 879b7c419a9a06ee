"""Prints, as JSON, every read of an attribute in the source: its class, its name and the function.

mypy tells which class is read, so `timeout_seconds` of one block does not count for another.
"""

import json
import os
from pathlib import Path

from mypy import build
from mypy.find_sources import create_source_list
from mypy.options import Options
from mypy.plugin import Plugin
from mypy.types import Instance, TupleType, TypeVarType, UnionType, get_proper_type

SOURCE = Path(__file__).parents[1] / "src" / "treadle"


def classes_of(receiver):
    match get_proper_type(receiver):
        case Instance() as one:
            return [one.type.fullname]
        case TupleType() as named:
            return classes_of(named.partial_fallback)
        case UnionType() as union:
            return [name for item in union.items for name in classes_of(item)]
        case TypeVarType() as variable:
            return classes_of(variable.upper_bound)
    return []


class Recorder(Plugin):
    def __init__(self, options):
        super().__init__(options)
        self.reads = set()

    def get_attribute_hook(self, fullname):
        return self._recording(fullname, "default_attr_type")

    def get_method_hook(self, fullname):
        return self._recording(fullname, "default_return_type")

    def _recording(self, fullname, unchanged):
        def record(context):
            if function := context.api.scope.top_level_function():
                for name in classes_of(context.type):
                    self.reads.add((name, fullname.rpartition(".")[2], function.fullname))
            return getattr(context, unchanged)

        return record if fullname.startswith("treadle.") else None


if __name__ == "__main__":
    options = Options()
    options.incremental, options.cache_dir = False, os.devnull
    options.follow_imports, options.follow_imports_for_stubs = "skip", False
    options.per_module_options = {"pydantic.main": {"follow_imports": "silent"}}
    sources = [s for s in create_source_list([str(SOURCE)], options) if "_proto" not in s.module]
    recorder = Recorder(options)
    build.build(sources, options, extra_plugins=[recorder])
    print(json.dumps(sorted(recorder.reads)))
