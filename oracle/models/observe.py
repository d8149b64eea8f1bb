"""Watches a model of transformers run, and notes what each layer's attention is handed."""

from __future__ import annotations

import contextlib
import functools
import math
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any
from unittest import mock

import torch
from torch import Tensor, nn
from transformers import cache_utils, masking_utils, modeling_utils
from transformers.modeling_layers import GradientCheckpointingLayer

from oracle.declare import UsageError
from oracle.models import formula
from oracle.models.model import Attention, Cache
from oracle.models.weightless import Weightless

TOKENS, ENCODER_TOKENS = 5, 7
# Layers that keep their state to themselves. The others are seen to write it to the cache.
_RECURRENT = ("RecurrentBlock", "LightningAttention", "LSTMLayer", "RwkvSelfAttention")
# These are not run, since their scan in plain torch takes gigabytes.
_SCANS = ("Mixer", "DeltaNet", "DeltaAttention", "MambaLayer")
_SOFTMAXES = (torch.softmax, Tensor.softmax, nn.functional.softmax)
_ROTATIONS = (torch.cos, torch.sin, Tensor.cos, Tensor.sin)
_MATMULS = (
    torch.matmul,
    torch.bmm,
    torch.baddbmm,
    Tensor.matmul,
    Tensor.baddbmm,
    Tensor.__matmul__,
)


@dataclass
class _Block:
    """What has happened since the last attention."""

    written: tuple[Tensor, Tensor] | None = None  # to the cache
    again: bool = False  # an earlier pass of a loop wrote to the same place
    kept: int | None = None  # tokens, by a cache that forgets
    norms: list[tuple[nn.Module, torch.Size]] = field(default_factory=list)  # and what they took


class Observer(Weightless):
    """Most models call transformers' attention interface. The older ones show by their softmax."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model
        self.attention: list[Attention] = []
        self.recurrences: dict[nn.Module, str] = {}  # each layer, and the class that recurs
        self.norm_widths: list[int] = []
        self._understood: set[nn.Module] = set()
        self._written: set[tuple[int, int]] = set()
        self._running: list[nn.Module] = []
        self._block = _Block()
        self._confirmed: dict[tuple[type, Attention], Attention] = {}
        self._local_masks: list[tuple[Tensor, dict[str, int]]] = []
        self._head_size = 0  # of the last product that could be q times K

    def run(self, **inputs: object) -> None:
        modules = dict(_text_modules(self.model))
        tokens = torch.full((getattr(self.model.config, "num_codebooks", 1), TOKENS), 3)
        with torch.no_grad(), self._watching(), self:
            self.model(input_ids=tokens, use_cache=any(map(_attends, modules.values())), **inputs)
        self.norm_widths += [shape[-1] for _, shape in self._block.norms]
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
            Attention(heads, size, size, cache="cross", causal=False, rotary_size=0, qk_norm=False)
        )

    @contextlib.contextmanager
    def _watching(self) -> Iterator[None]:
        for module in self.model.modules():
            module.register_forward_pre_hook(self._enter)
            module.register_forward_hook(self._leave)
            if _is_a_scan(module):
                module.forward = _unchanged

        def spy(method: str, note: Callable[..., None]) -> contextlib.AbstractContextManager:
            original = getattr(cache_utils.Cache, method)

            def noted(*args: object, **kwargs: object) -> object:
                note(*args)
                return original(*args, **kwargs)

            return mock.patch.object(cache_utils.Cache, method, noted)

        def interface(_: object, name: str, eager: formula.Eager) -> formula.Eager:
            return functools.partial(self._attend, eager)

        masks = masking_utils.ALL_MASK_ATTENTION_FUNCTIONS._global_mapping
        with (
            spy("update", self._write),
            spy("update_conv_state", lambda *_: self._recurs()),
            spy("update_recurrent_state", lambda *_: self._recurs()),
            mock.patch.object(modeling_utils.AttentionInterface, "get_interface", interface),
            mock.patch.dict(masks, eager=self._mask),
        ):
            yield

    def _write(self, cache: Any, k: Tensor, v: Tensor, index: int, *_: object) -> None:
        self._block.written = k, v
        self._block.again = (id(cache), index) in self._written
        self._written.add((id(cache), index))
        if index < len(cache.layers):
            self._block.kept = getattr(cache.layers[index], "sliding_window", None)

    def _enter(self, module: nn.Module, args: Sequence[object]) -> None:
        name = type(module).__name__
        if name.endswith("RMSNorm") and args and isinstance(args[0], Tensor):
            self._block.norms.append((self._running[-1], args[0].shape))
        self._running.append(module)
        if name.endswith(_RECURRENT) or _is_a_scan(module):
            self._recurs()
            self._understood.update(module.modules())

    def _leave(self, *_: object) -> None:
        self._running.pop()

    def _recurs(self) -> None:
        """A layer counts once, however many states it keeps."""
        layer = next((each for each in self._running[::-1] if _is_a_layer(each)), self._running[-1])
        self._understood.update(filter(_is_a_layer, self._running))
        self.recurrences.setdefault(layer, type(self._running[-1]).__name__)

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
        if (
            q.shape[2] != TOKENS
        ):  # each token attends to its own earlier layers, and to no other token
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
        elif func in _ROTATIONS:  # so that even the slowest pair of lanes visibly turns
            return func(args[0].sign())
        return super().__torch_function__(func, types, args, kwargs)

    def _are_logits(self, x: Tensor) -> bool:
        shaped = x.dim() > 2 and x.shape[-2:] in ((TOKENS, TOKENS), (TOKENS, ENCODER_TOKENS))
        return shaped and "Attention" in type(self._running[-1]).__name__

    def _note(self, layer: Attention, k: Tensor | None, *, tied: bool, cross: bool) -> None:
        block, self._block = self._block, _Block()
        self._understood.update(self._running)
        on_heads = [
            parent is self._running[-1] and shape[-1] == layer.head_size and len(shape) == 4
            for parent, shape in block.norms
        ]
        self.norm_widths += [
            shape[-1] for (_, shape), skip in zip(block.norms, on_heads, strict=True) if not skip
        ]
        turning = _turning_lanes(k) if k is not None and not cross else []
        layer = replace(
            layer,
            cache="cross" if cross else self._cache(block, tied),
            rotary_size=None if turning is None else len(turning),
            rotary_last=bool(turning and turning[0]),
            qk_norm=sum(on_heads) > (block.written is not None),
        )
        self.attention.append(layer if cross else _as_cached(layer, block.written))

    def _cache(self, block: _Block, tied: bool) -> Cache:
        if block.written and not block.again:
            return "tied" if tied else "own"
        return "shared" if any(each.writes_cache for each in self.attention) else "none"


def _as_cached(layer: Attention, written: tuple[Tensor, Tensor] | None) -> Attention:
    """Engines attend to what is cached: a latent row as it is, and K and V before any repeat."""
    if not written:
        return layer
    (kv_heads, k_size), v_size = written[0].shape[1::2], written[1].shape[3]
    if (k_size, v_size) == (layer.head_size, layer.value_size):
        return replace(layer, heads=(layer.heads[0], kv_heads))
    if kv_heads != 1 or layer.rotary_size not in (0, v_size):
        raise UsageError(f"a layer of {layer.sizes} caches {kv_heads} of {k_size} and of {v_size}")
    if layer.cache == "shared":
        raise UsageError("its layers of latent attention write over each other's cache")
    return replace(
        layer,
        cache="latent",
        heads=(layer.heads[0], 1),
        head_size=k_size + v_size,
        value_size=k_size,
        scale=layer.scale or 1 / math.sqrt(layer.head_size),
        qk_norm=False,
    )


def _turning_lanes(k: Tensor) -> list[int] | None:
    """Every token has the same key before RoPE, so the lanes that differ are those that turn."""
    head = k[0, 0, :TOKENS].double()
    if not head.any():  # a norm took the mean away
        return None
    return ((head - head[0]).abs().amax(0) > 1e-5 * head.abs().max()).nonzero().flatten().tolist()


def _text_modules(model: nn.Module, path: str = "") -> Iterator[tuple[str, nn.Module]]:
    """All modules, but those of a tower for images or sound."""
    for name, module in model.named_children():
        if not re.search("Vision|Audio", type(module).__name__):
            yield path + name, module
            yield from _text_modules(module, f"{path}{name}.")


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
