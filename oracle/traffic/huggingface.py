"""Runs a Hugging Face model on a prompt, and records what its attention and QK norms are given."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from oracle.core.formats import torch_dtype
from oracle.declare import Kernel, Options, UsageError
from oracle.models.hub import first_line, is_hub_name, library
from oracle.reference.dense import visible_keys
from oracle.traffic.capturing import Capture

if TYPE_CHECKING:
    from transformers import PreTrainedModel, PreTrainedTokenizerBase

_INTERFACE = "kernel_oracle"
_MOST_LOGITS = 2**26  # that a model's eager attention is left to hold at once
_NORMS = (
    ("q_norm", "k_norm"),
    ("q_layernorm", "k_layernorm"),
    ("query_layernorm", "key_layernorm"),
)


def load(name: str, dtype: str | None) -> tuple[PreTrainedModel, PreTrainedTokenizerBase | None]:
    """A causal language model and its tokenizer, if it has one. No code of the model's is run."""
    if not is_hub_name(name) and not Path(name, "config.json").is_file():
        raise UsageError(f"{name} is neither a name on the hub nor a folder with a config.json")
    transformers = library("transformers")
    transformers.utils.logging.disable_progress_bar()
    try:
        model = transformers.AutoModelForCausalLM.from_pretrained(
            name,
            dtype=torch_dtype(dtype) if dtype else "auto",
            attn_implementation="eager",
            trust_remote_code=False,
            use_safetensors=True,
        )
    except Exception as error:
        raise UsageError(f"cannot load {name} as a language model: {first_line(error)}") from None
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(name, trust_remote_code=False)
    except Exception:
        tokenizer = None
    return model.eval(), tokenizer


def token_ids(
    model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase | None, text: str, count: int | None
) -> Tensor:
    """The text's tokens, cut or repeated to `count`. Without a tokenizer they are its bytes."""
    ids = tokenizer(text)["input_ids"] if tokenizer else []
    ids = ids if len(set(ids)) > 1 else list(text.encode(errors="replace"))
    if not ids:
        raise UsageError("the prompt is empty")
    index = torch.arange(count or len(ids)) % len(ids)
    return torch.tensor(ids)[index] % model.get_input_embeddings().num_embeddings


def record(
    model: PreTrainedModel,
    ids: Tensor,
    capture: Capture,
    *,
    steps: int,
    layers: Collection[int] | None = None,
) -> None:
    """One prefill of these tokens, and then `steps` greedy decodes."""
    config = model.config.get_text_config()
    most, count = getattr(config, "max_position_embeddings", None), config.num_hidden_layers
    if most and len(ids) + steps > most:
        raise UsageError(
            f"the model takes {most:,} tokens, not {len(ids) + steps:,}; lower --tokens"
        )
    if beyond := [layer for layer in layers or () if layer >= count]:
        raise UsageError(f"the model has layers 0 to {count - 1}, and no layer {beyond[0]}")
    with _Tap(capture, layers).attached(model), torch.no_grad():
        ids = ids[None].to(model.device)
        model.generate(
            ids,
            attention_mask=torch.ones_like(ids),
            min_new_tokens=steps + 1,
            max_new_tokens=steps + 1,
            do_sample=False,
            num_beams=1,
            cache_implementation="dynamic",
            pad_token_id=0,
        )


class _Tap:
    """An attention function for transformers that records, and then runs the model's own."""

    def __init__(self, capture: Capture, layers: Collection[int] | None) -> None:
        self.capture = capture
        self.layers = layers
        self._normed: dict[nn.Module, Tensor] = {}  # the last input of each norm

    @contextlib.contextmanager
    def attached(self, model: PreTrainedModel) -> Iterator[None]:
        transformers, usual = library("transformers"), model.config._attn_implementation
        transformers.AttentionInterface.register(_INTERFACE, self.attend)
        masks = transformers.AttentionMaskInterface
        masks.register(_INTERFACE, masks()["eager"])
        with contextlib.ExitStack() as stack:
            for norm in (each for module in model.modules() for each in _norms(module)):
                stack.enter_context(norm.register_forward_pre_hook(self._note))
            stack.callback(model.set_attn_implementation, usual)
            model.set_attn_implementation(_INTERFACE)
            yield

    def _note(self, norm: nn.Module, arguments: tuple[Tensor, ...]) -> None:
        self._normed[norm] = arguments[0]

    def attend(self, module: nn.Module, *tensors: Tensor, **options: Any) -> object:
        """The tensors are q, k and v, each [1, heads, tokens, head], and the additive mask."""
        layer, (q, k, v) = getattr(module, "layer_idx", None), tensors[:3]
        if self.layers is None or layer in self.layers:
            note = f"layer {layer}, {'prefill' if q.shape[2] == k.shape[2] else 'decode'}"
            mask = tensors[3] if tensors[3:] else options.get("attention_mask")
            self._record_norms(module, q, k, note)
            self._record_attention(module, (q, k, v), mask, options, note)
        own = getattr(sys.modules[type(module).__module__], "eager_attention_forward", None)
        plain = options.get("softcap") is None and options.get("s_aux") is None
        if not own or (plain and q.shape[1] * q.shape[2] * k.shape[2] > _MOST_LOGITS):
            own = library("transformers").AttentionInterface()["sdpa"]
        return own(module, *tensors, **options)

    def _record_attention(
        self,
        module: nn.Module,
        qkv: tuple[Tensor, ...],
        mask: Tensor | None,
        options: dict[str, Any],
        note: str,
    ) -> None:
        q, k, v = (each[0].transpose(0, 1).contiguous() for each in qkv)
        sight = _sight(module, len(q), len(k), mask, options.get("sliding_window"))
        if sight is None or k.shape != v.shape:
            what = "a mask or a bias of its own" if sight is None else "values of another size"
            self.capture.skip(f"{type(module).__name__} is not recorded: it has {what}")
            return
        arguments = {
            **{"q": q, "k": k.to(q.dtype), "v": v.to(q.dtype)},
            "query_start": torch.tensor([0, len(q)]),
            "key_start": torch.tensor([0, len(k)]),
            "scale": options.get("scaling"),
            "softcap": options.get("softcap"),
            "sinks": options.get("s_aux"),
        }
        self.capture.record(_kernel("paged_attention"), arguments | sight, note)

    def _record_norms(self, module: nn.Module, q: Tensor, k: Tensor, note: str) -> None:
        norms = _norms(module)
        arguments: dict[str, object] = {}
        if not norms or not all(norm in self._normed for norm in norms):
            return
        for name, norm, like in zip("qk", norms, (q, k), strict=True):
            x, (_, heads, _, size) = self._normed.pop(norm), like.shape
            if norm.weight.shape != (size,) or x.shape[-1] != size:
                self.capture.skip("its QK norm is not recorded: it is not one of each head alone")
                return
            x = x.transpose(1, 2) if x.dim() == 4 and x.stride(1) < x.stride(2) else x
            eps = getattr(norm, "variance_epsilon", None) or getattr(norm, "eps", None)
            arguments[name] = x.reshape(-1, heads, size).contiguous()
            arguments |= {f"{name}_weight": norm.weight, "eps" if name == "q" else "k_eps": eps}
        self.capture.record(_kernel("qk_norm", _weight_offset(norms[0])), arguments, note)


def _norms(module: nn.Module) -> list[Any]:
    """An attention module's RMS norms of q and k, if it has both."""
    for names in _NORMS:
        norms = [getattr(module, name, None) for name in names]
        rms = ("rms" in type(norm).__name__.lower() for norm in norms)
        if all(rms) and all(getattr(norm, "weight", None) is not None for norm in norms):
            return norms
    return []


def _weight_offset(norm: Any) -> float:
    """What the norm adds to its weights, as its own answer for weights of 0 shows."""
    zeros = {"weight": torch.zeros_like(norm.weight)}
    answer = torch.func.functional_call(norm, zeros, torch.ones_like(norm.weight))
    return float(round(float(answer[0])))


def _sight(
    module: nn.Module, queries: int, keys: int, mask: Tensor | None, window: int | None
) -> dict[str, object] | None:
    """`causal` and `window`, if they say all that the mask says."""
    if mask is None:
        return {"causal": queries == 1 or getattr(module, "is_causal", True), "window": window}
    mask = mask[0, :, :, :keys].cpu()
    position = torch.arange(keys, dtype=torch.int32)
    seen, behind = mask == 0, position[keys - queries :, None] - position
    reach = int(seen[0, -1].sum())
    for causal, size in ((True, window), (True, None), (True, reach), (False, None)):
        fits = (seen == visible_keys(behind, causal=causal, window=size)).all()
        if fits and (seen | (mask < -1e4)).all():
            return {"causal": causal, "window": size}
    return None


def _kernel(op: str, weight_offset: float = 0.0) -> Kernel:
    """Stands for the model's own code, which no replay can name."""
    return Kernel(op, lambda: None, (), Options(weight_offset=weight_offset))
