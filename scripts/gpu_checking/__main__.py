"""Run one part, in a temporary folder."""

import argparse
import importlib
import sys
import tempfile
from pathlib import Path

import torch
import transformers

parser = argparse.ArgumentParser(prog="python -m gpu_checking", description=__doc__)
parser.add_argument("part", choices=["nccl", "rate", "parity", "memory", "decoding", "job"])
parser.add_argument("--toy", action="store_true", help="toy sizes on a CPU")
flags = parser.parse_args()

transformers.logging.disable_progress_bar()
device = "a CPU, at toy size" if flags.toy else torch.cuda.get_device_name()
print(f"\n# {flags.part}: on {device}, with torch {torch.__version__} and transformers {transformers.__version__}")
with tempfile.TemporaryDirectory() as folder:
    passed = importlib.import_module(f"gpu_checking.{flags.part}").run(Path(folder), flags.toy)
sys.exit(0 if passed else 1)
