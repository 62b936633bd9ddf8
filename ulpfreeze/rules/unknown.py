"""The rule for an optimizer that no other rule recognizes."""

from ulpfreeze.rules.adam import ADAM
from ulpfreeze.rules.base import UpdateRule


class UnknownRule(UpdateRule):
    is_known = False
    size_log_sigma = 1.0  # Lion's and Adafactor's updates are over 4 times Adam's

    @property
    def modelled_as(self) -> UpdateRule:
        return ADAM


UNKNOWN = UnknownRule()
