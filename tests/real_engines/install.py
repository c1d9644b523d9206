"""Installs a serving engine's own wheel into this interpreter, less what only a GPU can use: python
install.py ENGINE.
"""

import importlib.metadata
import re
import subprocess
import sys
from pathlib import Path

VERSIONS = {"vllm": "0.35.0", "vllm-newest": "0.36.0", "sglang": "1.0.1"}
# Triton 3.9's interpreter rejects a mask in vLLM's conv, and 3.6's needs this NumPy.
TORCH = ["torch==2.14.1", "torchvision==0.29.1"]
LAST = ["triton==3.6.0", "numpy<2.4"]
LEFT_OUT = re.compile(
    r"torch$|torch(audio|vision|codec|_memory)|flashinfer|tilelang|nvidia-(?!ml-py)|nvshmem|cuda-|quack|humming|sgl-|sglang-kernel"
    r"|pynv|tokenspeed|instanttensor|fastsafetensors|tml-|modelscope|datasets|py-spy|outlines$",
    re.IGNORECASE,
)


def pip(*arguments):
    subprocess.run([sys.executable, "-m", "pip", "install", "--quiet", *arguments], check=True)


if __name__ == "__main__":
    engine = sys.argv[1].partition("-")[0]
    pip("--no-deps", f"{engine}=={VERSIONS[sys.argv[1]]}")
    wanted = [each for each in importlib.metadata.requires(engine) if "extra ==" not in each]
    pip(
        *TORCH,
        "dill",
        "pytest",
        "pytest-timeout",
        *(each for each in wanted if not LEFT_OUT.match(re.match(r"[\w.-]+", each)[0])),
    )
    pip("--no-deps", *LAST, "--editable", str(Path(__file__).parents[2]))
