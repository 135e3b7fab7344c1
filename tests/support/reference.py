"""What transformers computes in float32, and how close an engine comes to it."""

import hashlib
import json
import tempfile
from dataclasses import dataclass
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
import tokenizers

_KEPT_FROM = 2000  # From this many tokens on, a reference takes minutes and is kept on disk.
_KEPT_IN = Path(tempfile.gettempdir()) / "kvgrove-references"
_BLOCK = 500  # Rows of logits in memory at once.


def natural_ids(folder, count):
    """The first `count` tokens of Python's own help, without repeated paragraphs."""
    paragraphs = dict.fromkeys("\n\n".join(topics.values()).split("\n\n"))
    text = "\n\n".join(paragraphs)[: 12 * count]
    ids = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json")).encode(text).ids
    assert len(ids) >= count
    return ids[:count]


def log_softmax(logits):
    shifted = logits.astype(np.float64) - logits.max(axis=-1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(axis=-1, keepdims=True))


class Reference:
    """A model as transformers runs it on `ids`.

    With `by_layer`, a bf16 model is widened one layer at a time, which halves the memory.
    """

    def __init__(self, folder, ids, rope_scaling=None, by_layer=False):
        import torch
        from transformers import AutoConfig, AutoModelForCausalLM

        config = AutoConfig.from_pretrained(folder)
        if rope_scaling:
            config.rope_parameters = {**config.rope_parameters, **rope_scaling}
        dtype = torch.bfloat16 if by_layer else torch.float32
        model = AutoModelForCausalLM.from_pretrained(folder, config=config, dtype=dtype)
        if by_layer:
            _widen_by_layer(model)
        self.ids = ids
        self._head = model.lm_head.weight.detach().numpy()

        def compute():
            with torch.inference_mode():
                output = model.base_model(torch.tensor([ids]), use_cache=False)
            return output.last_hidden_state[0].numpy()

        if len(ids) < _KEPT_FROM:
            self._hidden = compute()
        else:
            self._hidden = _kept(_content_key(folder, ids, rope_scaling), compute)

    def logits(self, start=0, stop=None):
        return self._hidden[start:stop] @ self._head.T


@dataclass
class Agreement:
    """For each position: KL(reference || engine), and whether the top tokens are the same."""

    kl: np.ndarray
    same_top: np.ndarray


def agreement(engine, reference):
    kl, same_top = [], []
    for start in range(0, len(reference.ids), _BLOCK):
        prompt = reference.ids[: start + _BLOCK]
        ours = log_softmax(engine.logits(prompt, last=len(prompt) - start))
        theirs = log_softmax(reference.logits(start, len(prompt)))
        kl.append((np.exp(theirs) * (theirs - ours)).sum(axis=-1))
        same_top.append(ours.argmax(axis=-1) == theirs.argmax(axis=-1))
    return Agreement(np.concatenate(kl), np.concatenate(same_top))


def _widen_by_layer(model):
    def widen(layer, *_):
        layer.float()

    def drop(layer, *_):
        layer.to("meta")

    for module in (model.model.embed_tokens, model.model.norm, model.lm_head):
        widen(module)
    for layer in model.model.layers:
        layer.register_forward_pre_hook(widen)
        layer.register_forward_hook(drop)


def _content_key(folder, ids, rope_scaling):
    import transformers

    key = hashlib.sha256(json.dumps([transformers.__version__, ids, rope_scaling]).encode())
    for path in [folder / "config.json", *sorted(folder.glob("*.safetensors"))]:
        key.update(path.read_bytes())
    return key.hexdigest()


def _kept(key, compute):
    path = _KEPT_IN / f"{key}.npy"
    if not path.exists():
        _KEPT_IN.mkdir(exist_ok=True)
        partial = path.with_suffix(".partial.npy")
        np.save(partial, compute())
        partial.replace(path)
    return np.load(path)
