"""The globals by which a pickle is known to run code, for the reports that list a file's globals.

No such list is complete, and nothing depends on it for safety: ptfmt calls no global at all.
"""

from __future__ import annotations

import re

_MODULES = """
    subprocess _posixsubprocess pty runpy importlib imp zipimport pkgutil pydoc pdb bdb cProfile
    timeit doctest ctypes _ctypes marshal shelve pickle _pickle cloudpickle pip webbrowser torch.hub
"""
_FUNCTIONS = {
    "builtins": "eval exec execfile compile apply breakpoint __import__ getattr setattr globals",
    "os|posix|nt": r"system popen[234]? exec\w+ _?spawn\w+ posix_spawnp? startfile",
    "_?operator": "attrgetter methodcaller",
    "code": r"interact Interactive\w+",
    "profile": "run runctx",
    "types": "CodeType FunctionType",
    "dill._dill|dill": "loads? _create_(function|code) _eval_repr _import_module _get_?attr",
    "joblib|joblib.numpy_pickle|numpy": "load",
    "numpy.testing._private.utils": "runstring",
    "torch|torch.serialization|torch.jit|torch.jit._serialization": "load",
    "torch.storage": "_load_from_bytes",
    "torch.utils.collect_env": r"run\w*",
}
# From protocol 4 a name can be a path of attributes, which reaches a function through any module.
_RUNS_CODE = re.compile(
    "|".join(
        [
            rf"^({'|'.join(map(re.escape, _MODULES.split()))})\.",
            r"\.(__builtins__|__globals__|__subclasses__|subprocess\.)",
            *(
                rf"(^|\.)({modules})\.({'|'.join(names.split())})(\.|$)"
                for modules, names in _FUNCTIONS.items()
            ),
        ]
    )
)
_VALUES = re.compile(r".*(Error|Exception|Expired|CompletedProcess)|_?ctypes\.c_\w+")


def runs_code(name: str) -> bool:
    """Whether calling the global of this dotted name can run any code that the file chooses."""
    return bool(_RUNS_CODE.search(name)) and not _VALUES.fullmatch(name)
