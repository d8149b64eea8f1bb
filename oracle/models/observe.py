"""Watches a model of transformers run, and notes what each layer's attention is handed."""

from __future__ import annotations

import contextlib
import functools
import math
import re
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from types import ModuleType
from typing import Any
from unittest import mock

import torch
from torch import Tensor, nn
from transformers import cache_utils, masking_utils, modeling_utils
from transformers.modeling_layers import GradientCheckpointingLayer

from oracle.declare import UsageError
from oracle.models import formula, probes, recurrent
from oracle.models.block import TOKENS, Block, Normed, is_an_indexer
from oracle.models.model import Attention, Cache
from oracle.models.steps import Conv, LayerNorm, Norm, Rope, Rows
from oracle.models.weightless import Weightless

ENCODER_TOKENS = 7
_NORM = re.compile("RMSNorm(Gated)?$", re.IGNORECASE)
# Layers that keep their state to themselves. The others are seen to write it to the cache.
_RECURRENT = ("RecurrentBlock", "LightningAttention", "LSTMLayer", "RwkvSelfAttention")
# These are not run unless their scan has a stand-in, since in plain torch it takes gigabytes.
_SCANS = ("Mixer", "DeltaNet", "DeltaAttention", "MambaLayer")
_SOFTMAXES = (torch.softmax, Tensor.softmax, nn.functional.softmax)
_RELUS = (torch.relu, Tensor.relu, nn.functional.relu)
_ROTATIONS = (torch.cos, torch.sin, Tensor.cos, Tensor.sin)
_MATMULS = (
    torch.matmul,
    torch.bmm,
    torch.baddbmm,
    Tensor.matmul,
    Tensor.baddbmm,
    Tensor.__matmul__,
)


class Observer(Weightless):
    """Most models call transformers' attention interface. The older ones show by their softmax."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model
        self.attention: list[Attention] = []
        self.recurrences: dict[nn.Module, recurrent.Recurring] = {}  # by layer
        self.norms: list[Norm] = []
        self._understood: set[nn.Module] = set()
        self._written: set[tuple[int, int]] = set()
        self._running: list[nn.Module] = []
        self._block = Block()
        self._confirmed: dict[tuple[type, Attention], Attention] = {}
        self._norms: dict[object, Norm] = {}  # what each class does with each shape
        self._rotations: dict[object, Rope | None] = {}
        self._local_masks: list[tuple[Tensor, dict[str, int]]] = []
        self._head_size = 0  # of the last product that could be q times K

    def run(self, **inputs: object) -> None:
        modules = dict(_text_modules(self.model))
        tokens = torch.full((getattr(self.model.config, "num_codebooks", 1), TOKENS), 3)
        with torch.no_grad(), self._watching(), self:
            self.model(input_ids=tokens, use_cache=any(map(_attends, modules.values())), **inputs)
        self.norms += [each.norm for each in self._block.norms]
        for name, module in modules.items():
            if _attends(module) or (_is_a_layer(module) and _convolves(module)):
                self._account_for(name, module)

    def _account_for(self, name: str, module: Any) -> None:
        """Nothing that mixes tokens may go unseen. Attention to images is idle on text alone."""
        if module in self._understood:
            return
        if "Cross" not in type(module).__name__:
            raise UsageError(f"it is not clear what its {type(module).__name__} ({name}) computes")
        size, heads = module.head_dim, (module.num_heads, module.num_key_value_heads)
        self.attention.append(
            Attention(heads, size, size, cache="cross", causal=False, rope=None, qk_norm=False)
        )

    @contextlib.contextmanager
    def _watching(self) -> Iterator[None]:
        for module in self.model.modules():
            module.register_forward_pre_hook(self._enter, with_kwargs=True)
            module.register_forward_hook(self._leave)
            if _is_a_scan(module) and not vars(_family(module)).keys() & recurrent.READERS:
                module.forward = _unchanged

        def spy(method: str, note: Callable[..., None]) -> contextlib.AbstractContextManager:
            original = getattr(cache_utils.Cache, method)

            def noted(*args: object, **kwargs: object) -> object:
                note(*args, **kwargs)
                return original(*args, **kwargs)

            return mock.patch.object(cache_utils.Cache, method, noted)

        def interface(_: object, name: str, eager: formula.Eager) -> formula.Eager:
            return functools.partial(self._attend, eager)

        masks = masking_utils.ALL_MASK_ATTENTION_FUNCTIONS._global_mapping
        with (
            spy("update", self._write),
            spy("update_compressed_states", self._write_rows),
            spy("update_conv_state", self._write_state),
            spy("update_recurrent_state", self._write_state),
            mock.patch.object(modeling_utils.AttentionInterface, "get_interface", interface),
            mock.patch.dict(masks, eager=self._mask),
            contextlib.ExitStack() as stand_ins,
        ):
            for family in set(map(_family, self.model.modules())):
                for name, function in self._stand_ins(family):
                    stand_ins.enter_context(mock.patch.object(family, name, function))
            yield

    def _stand_ins(self, family: ModuleType) -> Iterator[tuple[str, Callable[..., object]]]:
        """For the functions that a family's classes call for recurrences and for RoPE."""
        for name, function in list(vars(family).items()):
            if name in recurrent.READERS:
                yield name, functools.partial(self._step, name)
            elif name.startswith("apply_rotary"):
                yield name, functools.partial(self._rotate, function)

    def _write(
        self, cache: cache_utils.Cache, k: Tensor, v: Tensor, index: int, *_: object, **__: object
    ) -> None:
        self._block.written = k, v
        self._block.again = (id(cache), index) in self._written
        self._written.add((id(cache), index))
        if index < len(cache.layers):
            self._block.kept = getattr(cache.layers[index], "sliding_window", None)

    def _write_rows(
        self, _: object, rows: Tensor, *args: object, group_size: int = 1, **kwargs: object
    ) -> None:
        self._block.rows.append(Rows(self._indexing, rows.shape[-1], group_size))

    def _write_state(self, *args: object, **kwargs: object) -> None:
        self._recurs()[1].states += 1

    def _step(self, kernel: str, /, *args: object, **kwargs: object) -> object:
        module, layer = self._recurs()
        step, returned = recurrent.READERS[kernel](module, *args, **kwargs)
        layer.steps.append(step)
        if not isinstance(step, Conv):
            self._understood.add(module)
        return returned

    @property
    def _indexing(self) -> bool:
        return any(map(is_an_indexer, self._running))

    def _rotate(
        self, rotate: Callable[..., object], x: Tensor, *rest: object, **named: object
    ) -> object:
        key = rotate, x.shape, *(each.shape for each in rest if isinstance(each, Tensor))
        if key not in self._rotations:
            self._rotations[key] = probes.rotation(rotate, x, rest, named)
        self._block.ropes.setdefault(self._indexing, self._rotations[key])
        return rotate(x, *rest, **named)

    def _enter(self, module: nn.Module, args: Sequence[object], kwargs: dict[str, object]) -> None:
        name = type(module).__name__
        if _NORM.search(name) and not _norms_within(module) and args:
            self._normalise(module, [*args, kwargs.get("gate")])
        self._running.append(module)
        if name.endswith(_RECURRENT) or _is_a_scan(module):
            self._recurs()[1].recurs = True
            self._understood.update(module.modules())

    def _normalise(self, module: nn.Module, args: Sequence[object]) -> None:
        x, gate = args[:2]
        if isinstance(x, Tensor):
            sizes = (each for each in vars(module).values() if type(each) in (int, bool, str))
            key = type(module), x.shape, isinstance(gate, Tensor), *sizes
            if key not in self._norms:
                self._norms[key] = probes.norm(module, x.shape, isinstance(gate, Tensor))
            turned = False in self._block.ropes
            self._block.norms.append(Normed(self._norms[key], self._running[-1], x.dim(), turned))

    def _leave(self, *_: object) -> None:
        self._running.pop()

    def _recurs(self) -> tuple[nn.Module, recurrent.Recurring]:
        """The module that runs, and its layer, which counts once however many states it keeps."""
        module = self._running[-1]
        layer = next((each for each in self._running[::-1] if _is_a_layer(each)), module)
        self._understood.update(filter(_is_a_layer, self._running))
        seen = self.recurrences.setdefault(layer, recurrent.Recurring(type(module).__name__))
        return module, seen

    def _mask(self, **arguments: Any) -> Tensor | None:
        """A local mask is a window if the first query past it still sees the key before."""
        mask = masking_utils.eager_mask(**arguments)
        if size := arguments.get("local_size"):
            sees = arguments["mask_function"](*torch.tensor([0, 0, size, max(size - 1, 1)]))
            self._local_masks.append((mask, {"window" if sees else "chunk": size}))
        return mask

    def _attend(
        self,
        eager: formula.Eager,
        module: nn.Module,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        attention_mask: Tensor | None = None,
        **handed: Any,
    ) -> tuple[Tensor, Tensor | None]:
        if q.shape[2] != TOKENS:  # a token attends to its own earlier layers, and to no other
            return eager(module, q, k, v, attention_mask, **handed)
        local = next((each for mask, each in self._local_masks if mask is attention_mask), None)
        with torch._C.DisableTorchFunction():
            layer = formula.handed(module, q, k, v, attention_mask, handed)
            if (key := (type(module), layer)) not in self._confirmed:
                call = (eager, module, (q, k, v), attention_mask, handed)
                self._confirmed[key] = formula.confirmed(layer, *call)
        layer = self._confirmed[key]
        if local:
            layer = replace(layer, window=local.get("window"), chunk=local.get("chunk"))
        elif not layer.window:
            layer = replace(layer, window=self._block.kept)
        compressed = layer.compression is not None
        self._note(layer, k, tied=k is v, cross=k.shape[2] == ENCODER_TOKENS and not compressed)
        return torch.ones(1, TOKENS, q.shape[1], v.shape[3], dtype=q.dtype), None

    def __torch_function__(
        self,
        func: Callable[..., object],
        types: object,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> object:
        if func in _MATMULS:
            keys = (kwargs or {}).get("batch2", args[-1])
            self._head_size = keys.shape[-2] if keys.dim() > 2 else self._head_size
        elif func in _SOFTMAXES and self._are_logits(args[0]):
            heads = self._block.written[0].shape[1] if self._block.written else None
            layer = formula.of_logits(self._running[-1], args[0], heads, self._head_size)
            k = self._block.written[0] if self._block.written else None
            self._note(layer, k, tied=False, cross=args[0].shape[-1] == ENCODER_TOKENS)
        elif func is nn.functional.layer_norm:
            norm = LayerNorm(math.prod(args[1]), bias=(kwargs or {}).get("bias") is not None)
            self.norms.append(norm)
        elif func in _RELUS and self._indexing:
            self._block.rectified = True
        elif func in _ROTATIONS:  # so that even the slowest pair of lanes visibly turns
            return func(args[0].sign())
        return super().__torch_function__(func, types, args, kwargs)

    def _are_logits(self, x: Tensor) -> bool:
        shaped = x.dim() > 2 and x.shape[-2:] in ((TOKENS, TOKENS), (TOKENS, ENCODER_TOKENS))
        return shaped and "Attention" in type(self._running[-1]).__name__

    def _note(self, layer: Attention, k: Tensor | None, *, tied: bool, cross: bool) -> None:
        block, self._block = self._block, Block()
        self._understood.update(self._running)
        cache = "cross" if cross else self._cache(block, tied)
        layer, norms = block.around(replace(layer, cache=cache), self._running[-1], k)
        self.attention.append(layer)
        self.norms += norms

    def _cache(self, block: Block, tied: bool) -> Cache:
        if block.written and not block.again:
            return "tied" if tied else "own"
        return "shared" if any(each.writes_cache for each in self.attention) else "none"


def _text_modules(model: nn.Module, path: str = "") -> Iterator[tuple[str, nn.Module]]:
    """All modules, but those of a tower for images or sound."""
    for name, module in model.named_children():
        if not re.search("Vision|Audio", type(module).__name__):
            yield path + name, module
            yield from _text_modules(module, f"{path}{name}.")


def _family(module: nn.Module) -> ModuleType:
    return sys.modules[type(module).__module__]


def _norms_within(module: nn.Module) -> bool:
    return any(_NORM.search(type(each).__name__) for each in module.children())


def _attends(module: nn.Module) -> bool:
    return type(module).__name__.endswith(("Attention", "MLA"))


def _is_a_layer(module: nn.Module) -> bool:
    return isinstance(module, GradientCheckpointingLayer)


def _convolves(module: nn.Module) -> bool:
    return any(isinstance(each, nn.Conv1d) for each in module.modules())


def _is_a_scan(module: nn.Module) -> bool:
    named = type(module).__name__.endswith(_SCANS)
    return named and any(name.endswith("A_log") for name, _ in module.named_parameters())


def _unchanged(hidden_states: Tensor, *args: object, **kwargs: object) -> Tensor:
    return hidden_states
