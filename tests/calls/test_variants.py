import gc
import subprocess
import sys
import threading

import numpy as np
import pytest

import kvgrove
from tests.support.checks import work
from tests.support.reference import log_softmax, natural_ids
from tests.support.tiny import random_ids

pytestmark = pytest.mark.all_backends

PROMPT = random_ids(70)
REPEAT, DROP, REORDER = LAYER_LISTS = [0, 1, 2, 1, 2, 3], [0, 3], [3, 1, 0, 2]

SWEEP = """
import sys, psutil, kvgrove
engine = kvgrove.load(sys.argv[1], threads=1)
prompt = list(range(100, 400))
def sweep(count):
    for n in range(count):
        with engine.variant(layers=[0, 1, *[n % 4] * (1 + n % 3), 3]) as variant:
            variant.generate(prompt, max_tokens=2)
    return psutil.Process().memory_info().rss
before = sweep(6)
unused = [engine.variant(layers=[0, 1, 2, 3] * 2) for _ in range(5)]
print(psutil.Process().memory_info().rss - before)
for variant in unused:
    variant.close()
print(sweep(50) - before, engine.stats().memory_used)
"""


@pytest.fixture
def folder(tiny_model):
    return tiny_model(layers=4)


@pytest.fixture
def base(new_engine, folder):
    return new_engine(folder)


def transformers_logits(folder, layers, ids):
    import torch
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    name = "h" if model.config.model_type == "gpt2" else "layers"
    blocks = getattr(model.base_model, name)
    setattr(model.base_model, name, torch.nn.ModuleList(blocks[index] for index in layers))
    model.config.num_hidden_layers = len(layers)
    with torch.inference_mode():
        return model(torch.tensor([ids]), use_cache=False).logits[0].numpy()


def mean_kl(expected, actual):
    expected, actual = log_softmax(expected), log_softmax(actual)
    return (np.exp(expected) * (expected - actual)).sum(axis=-1).mean()


@pytest.mark.parametrize("family", ["llama", "gpt2"])
@pytest.mark.parametrize("layers", LAYER_LISTS)
def test_a_variant_is_transformers_with_the_same_layers(new_engine, tiny_model, family, layers):
    folder = tiny_model(family=family, layers=4)
    base = new_engine(folder, precision="portable")
    expected = transformers_logits(folder, layers, PROMPT)

    with base.variant(layers=layers) as variant:
        variant.logits(PROMPT[:40])  # The rest then reads each occurrence's own cached state.
        actual = variant.logits(PROMPT, last=30)

    assert mean_kl(expected[-30:], actual) <= 2e-4
    assert mean_kl(expected[-30:], base.logits(PROMPT, last=30)) > 2e-2


@pytest.mark.slow
def test_a_variant_of_a_real_model_is_transformers_with_the_same_layers(new_engine, smollm_folder):
    layers, ids = [*range(20), *range(10, 30)], natural_ids(smollm_folder, 200)
    expected = transformers_logits(smollm_folder, layers, ids)

    with new_engine(smollm_folder, precision="portable").variant(layers=layers) as deep:
        actual = deep.logits(ids, last=len(ids))

    same_top = np.mean(expected.argmax(axis=-1) == actual.argmax(axis=-1))
    print(f"mean KL {mean_kl(expected, actual):.2g}, same top token {same_top:.1%}")
    assert mean_kl(expected, actual) <= 2e-4
    assert same_top >= 0.99


@pytest.mark.parametrize("layers", [*LAYER_LISTS, [0, 1, 2, 3]])
def test_a_variant_never_touches_the_base_models_state(
    new_engine, folder, base, layers, assert_same
):
    context = base.context(PROMPT)
    tree, stats = base.tree(), base.stats()

    with base.variant(layers=layers) as variant:
        assert variant.generate(context, max_tokens=5).cached_tokens == 0
        assert variant.generate(context, max_tokens=5).cached_tokens == len(PROMPT) - 1
        assert base.tree() == tree
        variant.clear()
        variant.logits(random_ids(50, seed=1))
        computed = variant.stats().computed_tokens

    assert (base.tree(), base.stats().memory_used) == (tree, stats.memory_used)
    assert base.stats().computed_tokens == stats.computed_tokens + computed
    with work(base) as afterwards:
        logits = base.logits(context + [7])  # noqa: RUF005
    assert afterwards.computed == 1
    assert_same(logits, new_engine(folder).logits([*PROMPT, 7]))


def test_the_layer_list_is_part_of_the_fingerprint(base, assert_same):
    variants = [base.variant(layers=layers) for layers in (REPEAT, REPEAT, REORDER, range(4))]

    first, same, other, unchanged = (variant.fingerprint for variant in variants)
    assert first == same
    assert len({first, other, base.fingerprint}) == 3
    assert unchanged == base.fingerprint
    assert_same(variants[-1].logits(PROMPT), base.logits(PROMPT))


def test_variants_running_at_once_equal_each_alone(new_engine, folder, base):
    def alone(layers):
        return new_engine(folder).variant(layers=layers).generate(PROMPT, max_tokens=20).tokens

    jobs = [base.variant(layers=layers).stream(PROMPT, max_tokens=20) for layers in LAYER_LISTS]

    assert [job.result().tokens for job in jobs] == [alone(layers) for layers in LAYER_LISTS]


@pytest.mark.native_only  # It counts bytes in the native layout, which pads the heads.
def test_variants_share_the_memory_budget(new_engine, folder):
    base = new_engine(folder, memory=256 * 1024)  # 256 tokens of four layers
    base.context(random_ids(200))

    with base.variant(layers=REORDER) as variant:
        variant.context(random_ids(200))
        assert base.explain(random_ids(200)).reason == "evicted"
        with variant.context(random_ids(200)).pin(), pytest.raises(kvgrove.CacheFull):
            base.context(random_ids(200))

    assert base.generate(random_ids(200), max_tokens=1).tokens


def test_closing_a_variant_leaves_the_base_and_closing_the_base_ends_its_variants(base):
    first, second = base.variant(layers=REPEAT), base.variant(layers=DROP)
    first.context(PROMPT).pin()

    first.close()
    assert base.stats().memory_used == 0
    assert second.logits(PROMPT).shape == base.logits(PROMPT).shape
    base.close()

    for closed in (first, second):
        with pytest.raises(kvgrove.Error, match="closed"):
            closed.logits(PROMPT)


@pytest.mark.parametrize("layers", [[], [4], [-1], [0.5], ["0"], [True], "01", 3])
def test_a_bad_layer_list_is_refused(base, layers):
    with pytest.raises(kvgrove.InvalidRequest, match="layers"):
        base.variant(layers=layers)


def test_a_forgotten_variant_gives_its_memory_back(base):
    threads = set(threading.enumerate())
    base.variant(layers=REPEAT).logits(PROMPT)

    gc.collect()
    base.logits([5])
    base.clear()

    assert base.stats().memory_used == 0
    assert set(threading.enumerate()) <= threads


def test_variants_copy_no_weights_and_a_sweep_of_50_does_not_grow(tiny_model):
    # 4 MB of weights, and from 2.5 to 3.7 MB of state for each variant.
    wide = tiny_model(layers=4, hidden=64, heads=8, kv_heads=8, head_dim=64, intermediate=2048)

    output = subprocess.run([sys.executable, "-c", SWEEP, wide], capture_output=True, text=True)

    assert output.returncode == 0, output.stderr
    five_unused, growth, state_left = map(int, output.stdout.split())
    assert five_unused < 3e6
    assert growth < 3e6
    assert state_left == 0
