"""torch's dispatcher, whose hooks have no public names."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from torch._decomp import decomposition_table
from torch._ops import OpOverload as Operator
from torch.utils._python_dispatch import TorchDispatchMode

__all__ = ["DispatchMode", "Operator", "decomposed"]


class DispatchMode(TorchDispatchMode):
    """While it is entered, `dispatch` is called in place of each operator."""

    def dispatch(
        self, operator: Operator, args: Sequence[object], kwargs: Mapping[str, object]
    ) -> object:
        raise NotImplementedError

    def __torch_dispatch__(
        self,
        func: Operator,
        types: object,
        args: Sequence[object] = (),
        kwargs: Mapping[str, object] | None = None,
    ) -> object:
        return self.dispatch(func, args, kwargs or {})

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        """Nothing is compiled here, and importing the compiler takes seconds."""
        return False


def decomposed(operator: Operator, args: Sequence[object], kwargs: Mapping[str, object]) -> object:
    """The operator's result by way of simpler ones, or `NotImplemented` if torch knows none."""
    return decomposition_table.get(operator, operator.decompose)(*args, **kwargs)
