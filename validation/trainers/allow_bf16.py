"""Starts a trainer's CLI without the check that refuses bf16 on a CPU.

Each module uses the replaced function only to raise that error, so no dtype changes.
"""

import sys
from importlib import import_module

# The module that has the CLI's `main`, and the one that has the check.
_MODULES = {
    "llamafactory-cli": ("llamafactory.cli", "llamafactory.hparams.parser"),
    "axolotl": ("axolotl.cli.main", "transformers.training_args"),
}

if __name__ == "__main__":
    del sys.argv[0]
    cli, checker = map(import_module, _MODULES[sys.argv[0]])
    vars(checker)["is_torch_bf16_gpu_available"] = lambda: True
    cli.main()
