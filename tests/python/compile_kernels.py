"""Compiles a JSON list of (source, options) with the NVRTC of the wheel `nvidia-cuda-nvrtc`."""

import ctypes
import json
import os
import sys
from concurrent.futures import ThreadPoolExecutor
from importlib.metadata import files
from pathlib import Path

# NVRTC asks for its builtins by name alone, so they are loaded first.
LIBRARIES = {file.name: str(file.locate()) for file in files("nvidia-cuda-nvrtc")}
ctypes.CDLL(next(path for name, path in LIBRARIES.items() if name.startswith("libnvrtc-builtins.so")))
NVRTC = ctypes.CDLL(LIBRARIES["libnvrtc.so.13"])


def complaint(unit: tuple[str, list[str]]) -> str:
    source, options = unit
    program = ctypes.c_void_p()
    assert NVRTC.nvrtcCreateProgram(ctypes.byref(program), source.encode(), None, 0, None, None) == 0
    encoded = (ctypes.c_char_p * len(options))(*(option.encode() for option in options))
    status = NVRTC.nvrtcCompileProgram(program, len(options), encoded)
    code_size, log_size = ctypes.c_size_t(), ctypes.c_size_t()
    NVRTC.nvrtcGetCUBINSize(program, ctypes.byref(code_size))
    NVRTC.nvrtcGetProgramLogSize(program, ctypes.byref(log_size))
    log = ctypes.create_string_buffer(log_size.value)
    NVRTC.nvrtcGetProgramLog(program, log)
    NVRTC.nvrtcDestroyProgram(ctypes.byref(program))
    return "" if status == 0 and code_size.value > 0 else f"{options}: {log.value.decode()}"


units = json.loads(Path(sys.argv[1]).read_text())
with ThreadPoolExecutor(os.cpu_count()) as pool:
    complaints = [text for text in pool.map(complaint, units) if text]
if complaints:
    sys.exit(f"{len(complaints)} of {len(units)} failed:\n" + "\n".join(complaints[:5]))
print(len(units), "compiled")
