"""Following a scheduler that was made for the optimizer whose parameter groups were copied."""

from ulpfreeze.support.arrays import StateDict

_SCHEDULED = ("lr", "betas")  # OneCycleLR and CyclicLR also set the betas


class SchedulerLink:
    """Ties a copied parameter group to its source, which a scheduler may go on writing to.

    The dict is not simply shared, since our options in it would mark the other optimizer's
    checkpoints as stochastically rounded.
    """

    def __init__(self, source: StateDict) -> None:
        self._source = source
        self._theirs = {key: source[key] for key in _SCHEDULED if key in source}
        self._ours = dict(self._theirs)

    def pull(self, group: StateDict) -> None:
        """Take what has been set in the source since the last call, unless `group` was set too."""
        for key in self._theirs:
            if self._source[key] is not self._theirs[key] and group[key] is self._ours[key]:
                group[key] = self._source[key]
            self._theirs[key], self._ours[key] = self._source[key], group[key]

    def push(self, group: StateDict) -> None:
        """After a resume. Many schedulers work out the next learning rate from the last."""
        for key in self._theirs:
            self._source[key] = self._theirs[key] = self._ours[key] = group[key]
