"""A model that the caller has loaded is used in place, and stays the caller's."""

import copy
import gc
import weakref

import pytest
import torch

import kvgrove
from tests.support.backends import DEVICE
from tests.support.checks import work
from tests.support.families import assert_close, float32_model, logits_of
from tests.support.tiny import random_ids

PROMPT = random_ids(70)


def test_it_has_the_models_logits_tokens_and_template(new_engine, model, tokenizer):
    engine, messages = new_engine(model, tokenizer=tokenizer), [{"role": "user", "content": "Hi"}]

    assert not engine.exact
    assert_close(engine.logits(PROMPT, last=70), logits_of(model, PROMPT))
    assert engine.tokenize("July  12<|im_end|>") == tokenizer.encode("July  12<|im_end|>")
    assert engine.chat(messages).tokens == new_engine().chat(messages).tokens
    prompt = torch.tensor([PROMPT], device=DEVICE)
    theirs = model.generate(prompt, max_new_tokens=12, do_sample=False)
    assert engine.generate(PROMPT, max_tokens=12).tokens == theirs[0, 70:].tolist()


def test_each_form_of_tokenizer(new_engine, model, tokenizer, tiny_folder):
    used = copy.deepcopy(tokenizer)
    used(["a", "long text"], padding=True, truncation=True, max_length=2)
    forms = tokenizer, used, tokenizer.backend_tokenizer, tiny_folder
    engines = [new_engine(model, tokenizer=form) for form in forms]

    assert {tuple(engine.tokenize("ABCD")) for engine in engines} == {(*tokenizer.encode("ABCD"),)}
    assert engines[0].fingerprint == engines[1].fingerprint


def test_the_model_is_left_as_it_was_found(new_engine, tiny_model, tokenizer):
    def describe():
        modules = {name: (id(m), sorted(vars(m)), m.training) for name, m in model.named_modules()}
        buffers = {name: buffer.tolist() for name, buffer in model.named_buffers()}
        return modules, buffers, copy.deepcopy(vars(model.config)), torch.get_num_threads()

    model = float32_model(tiny_model(positions=64, config={"attention_dropout": 0.5})).to(DEVICE)
    expected = logits_of(model, PROMPT[:50])
    model.train()
    before = describe()

    engine = new_engine(model, tokenizer=tokenizer)
    assert_close(engine.logits(PROMPT[:50], last=50), expected)
    scaling = {"rope_type": "dynamic", "factor": 2.0}
    engine.variant(layers=[1, 0, 1], rope_scaling=scaling).generate(PROMPT, max_tokens=2)

    assert describe() == before
    with engine.stream(PROMPT[:5], max_tokens=50, ignore_eos=True):
        assert (logits_of(model.eval(), PROMPT[:50]) == expected).all()
    model(torch.tensor([PROMPT[:9]], device=DEVICE)).logits.sum().backward()


def test_no_weight_is_copied_and_closing_lets_them_go(tiny_folder, tokenizer):
    model = float32_model(tiny_folder).to(DEVICE)
    weight = weakref.ref(model.lm_head.weight)
    engine = kvgrove.load(model, tokenizer=tokenizer, threads=1)
    del model
    gc.collect()
    assert weight() is not None

    engine.close()
    gc.collect()
    assert weight() is None


def test_its_state_enters_no_tier(new_engine, model, tokenizer, tmp_path):
    with pytest.warns(RuntimeWarning, match="cache_dir is ignored"):
        engine = new_engine(model, tokenizer=tokenizer, cache_dir=tmp_path)
    engine.logits(PROMPT)
    engine.variant(layers=[0]).logits(PROMPT)
    engine.close()
    assert not list(tmp_path.iterdir())


def test_saved_state_is_tied_to_the_weights_as_they_are(new_engine, model, tokenizer, tmp_path):
    first, second = (new_engine(model, tokenizer=tokenizer) for _ in range(2))
    first.context(PROMPT).save(tmp_path / "state")
    with work(second) as counts:
        second.logits(second.restore(tmp_path / "state"))
    assert counts.computed == 1

    model.model.layers[0].mlp.up_proj.weight.data *= 2

    with pytest.raises(kvgrove.StateError, match="weights have changed"):
        first.context(PROMPT).save(tmp_path / "state")
    with pytest.raises(kvgrove.StateError, match="weights have changed"):
        second.restore(tmp_path / "state")
    with pytest.raises(kvgrove.StateError, match="differs in: weights"):
        new_engine(model, tokenizer=tokenizer).restore(tmp_path / "state")
    first.clear()
    assert_close(first.logits(PROMPT, last=70), logits_of(model, PROMPT))


def test_a_peft_model_and_a_forward_hook_keep_their_effect(new_engine, model, tokenizer):
    import peft

    plain = logits_of(model, PROMPT)
    torch.manual_seed(0)
    tuned = peft.get_peft_model(model, peft.LoraConfig(init_lora_weights=False, lora_alpha=32))
    model.model.layers[0].mlp.register_forward_hook(lambda module, inputs, output: output * 2)

    ours = new_engine(tuned, tokenizer=tokenizer).logits(PROMPT, last=70)

    assert_close(ours, logits_of(tuned, PROMPT))
    assert abs(ours - plain).mean() > 0.05 * plain.std()


def test_a_change_of_hooks_or_weights_drops_the_cache(new_engine, model, tokenizer):
    engine = new_engine(model, tokenizer=tokenizer)
    variant, mlp = engine.variant(layers=[0, 1]), model.model.layers[0].mlp

    def assert_current(recomputed=1):
        for each in (engine, variant):
            with work(each) as cold:
                assert_close(each.logits(PROMPT)[None], logits_of(model, PROMPT, last=1))
            with work(each) as warm:
                each.hidden_states(PROMPT)
            assert (cold.computed, warm.computed) == (len(PROMPT), recomputed)

    assert_current()
    with engine.context(PROMPT).pin():
        with mlp.register_forward_hook(lambda module, inputs, output: output * 3):
            assert_current(len(PROMPT))
        assert_current()
    with mlp.register_forward_pre_hook(lambda module, inputs: (-inputs[0],)):
        assert_current(len(PROMPT))
    with torch.no_grad():
        mlp.up_proj.weight.mul_(2)
    assert_current()
    model(torch.tensor([PROMPT], device=DEVICE), output_hidden_states=True)  # It leaves hooks.
    engine.clear()
    variant.clear()
    assert_current()


@pytest.mark.parametrize("by", ["hook", "peft"])
def test_a_strength_that_changes_between_calls_shows_in_each(new_engine, model, tokenizer, by):
    import peft

    strength = {"default": 0}
    if by == "hook":
        mlp = model.model.layers[0].mlp
        mlp.register_forward_hook(lambda module, inputs, output: output * strength["default"])
    else:
        peft.get_peft_model(model, peft.LoraConfig(init_lora_weights=False))
        strength = model.model.layers[0].self_attn.v_proj.scaling
    engine, found = new_engine(model, tokenizer=tokenizer), []

    for strength["default"] in (0, 2, 4):
        found.append(engine.logprobs(PROMPT).sum())
        assert_close(engine.logits(PROMPT, last=5), logits_of(model, PROMPT, last=5))

    assert len(set(found)) == 3


@pytest.mark.parametrize(("dtype", "bound"), [(torch.bfloat16, 0.05), (torch.float16, 0.01)])
def test_a_16_bit_model_and_its_saved_state(new_engine, model, tokenizer, tmp_path, dtype, bound):
    expected = logits_of(model, PROMPT, last=20)
    first, second = (new_engine(model.to(dtype), tokenizer=tokenizer) for _ in range(2))
    first.context(PROMPT[:50]).save(tmp_path / "state")
    second.restore(tmp_path / "state")

    with work(second) as counts:
        ours = second.logits(PROMPT, last=20)

    assert counts.computed == 20
    assert abs(ours - expected).mean() < bound * expected.std()


def test_what_cannot_be_used_is_named(new_engine, model, tokenizer):
    with pytest.raises(kvgrove.InvalidRequest, match="needs its tokenizer"):
        new_engine(model)
    with pytest.raises(kvgrove.InvalidRequest, match="loaded model"):
        new_engine(model, tokenizer=tokenizer, backend="native")
    for other in (model.model, torch.nn.Linear(1, 1)):
        with pytest.raises(kvgrove.ModelError, match=type(other).__name__):
            new_engine(other, tokenizer=tokenizer)
    model.model.layers[1].to("meta")
    with pytest.raises(kvgrove.ModelError, match=f"{DEVICE}.* and meta"):
        new_engine(model, tokenizer=tokenizer)
