"""Which trainer a config is for, going by its keys as a whole, and what in it cannot be read."""

from ulpfreeze.errors import InputError
from ulpfreeze.setups import axolotl, keys, launchers, llama_factory, torchtune, trainer, trl
from ulpfreeze.setups.config import MEASURE_IT, Config
from ulpfreeze.support.checks import check_choice

# Of two that fit a config equally well, the earlier one reads it.
READERS = {
    "torchtune": torchtune,
    "axolotl": axolotl,
    "trainer": trainer,
    "trl": trl,
    "llama-factory": llama_factory,
}
_NAMED_KEYS = 3  # in one message


def choose_reader(config: Config, name: str | None) -> str:
    """Return the name of the trainer whose rules apply. `name` is the user's --trainer."""
    if name is not None:
        check_choice("trainer", name, tuple(READERS))
        if not READERS[name].owns(config) and _is_mostly_unknown(config, name):
            unknown = _listed(keys.unknown_keys(config, name))
            raise InputError(
                f"{config.path} is not a config of {name}, which does not have most of its keys "
                f"({unknown}). {MEASURE_IT}"
            )
        return name
    if best := _best_fit(config):
        return best
    if launchers.owns(config):
        raise InputError(
            f"{config.path} is a launcher's file: give it with --launcher, after the config"
        )
    raise InputError(
        f"{config.path} is not recognized as a config of {', '.join(READERS)}. {MEASURE_IT}"
    )


def doubts_about_keys(config: Config, name: str) -> list[str]:
    """Return the reasons why that trainer's rules may not tell how the weights are stored."""
    unknown = keys.unknown_keys(config, name)
    includes = [key for key in unknown if keys.is_include(config, key)]
    if includes:
        return [f"{_listed(includes)} may bring in settings from another file, which is not read"]
    if risky := [key for key in unknown if keys.may_bear_on_precision(config, key)]:
        return [f"{_listed(risky)} may change the precision, in a way that is unknown for {name}"]
    if _is_mostly_unknown(config, name):
        return [f"{name} does not have most of these keys ({_listed(unknown)})"]
    best = _best_fit(config)
    if best and len(keys.unknown_keys(config, best)) < len(unknown):
        return [f"the keys fit {best} better than {name}, which does not have {_listed(unknown)}"]
    return []


def _best_fit(config: Config) -> str | None:
    """Of the trainers whose own keys the config has, return the one that lacks the fewest."""
    owners = [name for name, reader in READERS.items() if reader.owns(config)]
    return min(owners, key=lambda name: len(keys.unknown_keys(config, name)), default=None)


def _is_mostly_unknown(config: Config, name: str) -> bool:
    return 2 * len(keys.unknown_keys(config, name)) > len(config.values)


def _listed(names: list[str]) -> str:
    text = ", ".join(f"`{name[:40]}`" for name in names[:_NAMED_KEYS])
    more = len(names) - _NAMED_KEYS
    return f"{text} and {more:,} more" if more > 0 else text
