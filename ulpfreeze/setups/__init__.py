"""What a trainer will really do with the weights: one file for each trainer's config."""

from ulpfreeze.errors import InputError
from ulpfreeze.setups import axolotl, launchers, llama_factory, torchtune, trainer, trl
from ulpfreeze.setups.config import Config
from ulpfreeze.setups.training import Training
from ulpfreeze.support.checks import check_choice

# The first that owns a config reads it. The later ones' keys are among the earlier ones'.
_READERS = {
    "torchtune": torchtune,
    "axolotl": axolotl,
    "llama-factory": llama_factory,
    "trl": trl,
    "trainer": trainer,
}


def read_training(config: Config, launcher: str | None, named: str | None) -> Training:
    """`launcher` and `named` are the user's --launcher and --trainer."""
    if named is not None:
        check_choice("trainer", named, tuple(_READERS))
    if (name := named or next((n for n, r in _READERS.items() if r.owns(config)), None)) is None:
        if launchers.owns(config):
            raise InputError(
                f"{config.path} is a launcher's file: give it with --launcher, after the config"
            )
        raise InputError(
            f"{config.path} is no config of {', '.join(_READERS)}: say which it is with --trainer, "
            "or give the weights and a schedule in its place"
        )
    training: Training = _READERS[name].read(config)
    if name == "trainer" and not named:
        trainer.allow_for_trl(config, training)
    if name != "torchtune":
        launchers.apply(config, training, launcher)
    elif launcher not in (None, launchers.PLAIN):
        raise InputError("torchtune shards by itself, and keeps its dtype: drop --launcher")
    return training
