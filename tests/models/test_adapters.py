"""LoRA variants match PEFT, and share nothing but weights with their base."""

import json
import shutil

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import kvgrove
from tests.support.checks import work
from tests.support.families import assert_close, float32_model, logits_of
from tests.support.gguf_files import write_gguf
from tests.support.tiny import random_ids

pytestmark = pytest.mark.all_backends

PROMPT = random_ids(70)


def adapt(folder, into, seed=0, whole=False, **options):
    """Save a random adapter for the model in `folder`, and return the adapted PEFT model."""
    import peft
    import torch

    options = {"r": 3, "lora_alpha": 5, "target_modules": "all-linear", **options}
    model = peft.get_peft_model(float32_model(folder), peft.LoraConfig(**options))
    generator = torch.Generator().manual_seed(seed)
    with torch.no_grad():
        for name, weight in model.named_parameters():
            if "lora_" in name:
                weight.copy_(0.15 * torch.randn(weight.shape, generator=generator))
    model.save_pretrained(into, save_embedding_layers=whole)
    return model.eval()


@pytest.fixture(scope="module")
def adapter(tiny_folder, tmp_path_factory):
    folder = tmp_path_factory.mktemp("adapter")
    adapt(tiny_folder, folder)
    return folder


@pytest.mark.parametrize(
    ("model", "options"),
    [
        ({}, {}),
        ({}, {"target_modules": ["v_proj", "up_proj"], "layers_to_transform": [1]}),
        ({}, {"use_rslora": True, "rank_pattern": {"k_proj": 6}, "alpha_pattern": {"0.mlp.*": 2}}),
        ({"tied": False, "vocab_padding": 3}, {"target_modules": ["lm_head", "o_proj"]}),
        ({"family": "gpt2", "dtype": "f32"}, {"fan_in_fan_out": True}),
        ("phi3", {}),
        ("olmo2", {}),
    ],
    ids=["all", "some", "patterns", "head", "gpt2", "phi3", "olmo2"],
)
def test_an_adapter_matches_peft(new_engine, tiny_model, family_folder, tmp_path, model, options):
    folder = family_folder(model) if isinstance(model, str) else tiny_model(**model)
    theirs = logits_of(adapt(folder, tmp_path, **options), PROMPT)
    base = new_engine(folder, precision="portable")

    ours = base.variant(adapter=tmp_path).logits(PROMPT, last=len(PROMPT))

    assert_close(ours, theirs)
    assert abs(base.logits(PROMPT) - theirs[-1]).mean() > 0.05 * theirs.std()


@pytest.mark.parametrize("tied", [True, False])
@pytest.mark.filterwarnings("ignore:.*tie_word_embeddings")
def test_a_stored_copy_of_the_head_must_be_the_models_own(new_engine, tiny_model, tmp_path, tied):
    folder, path = tiny_model(tied=tied), tmp_path / "adapter_model.safetensors"
    tuned = adapt(folder, tmp_path, whole=True, target_modules=["lm_head", "q_proj"])
    base, stored = new_engine(folder, precision="portable"), load_file(path)

    ours = base.variant(adapter=tmp_path).logits(PROMPT, last=len(PROMPT))

    assert_close(ours, logits_of(tuned, PROMPT))
    head = stored[name := "base_model.model.lm_head.base_layer.weight"]
    for trained in np.vstack([head[:-1], head[:1]]), np.vstack([head, head[:1]]):
        save_file(stored | {name: trained}, path)
        with pytest.raises(kvgrove.ModelError, match=r"replaces the model's head.*Merge"):
            base.variant(adapter=tmp_path)


def test_the_part_of_an_adapter_for_images_is_left_out(engine, adapter, tmp_path, assert_same):
    path = shutil.copytree(adapter, tmp_path / "copy") / "adapter_model.safetensors"
    text = {
        name.replace(".model.layers", ".model.language_model.layers"): values
        for name, values in load_file(path).items()
    }
    images = {
        name.replace("language_model", "vision_tower.vision_model.encoder"): -values
        for name, values in text.items()
    }
    save_file(text | images, path)

    logits = engine.variant(adapter=path.parent).logits(PROMPT)

    assert_same(logits, engine.variant(adapter=adapter).logits(PROMPT))
    save_file(images, path)
    with pytest.raises(kvgrove.ModelError, match="no LoRA weights for text"):
        engine.variant(adapter=path.parent)


@pytest.mark.native_only
@pytest.mark.parametrize("family", ["qwen3_5_text", "qwen3_next", "gemma4_text"])
def test_an_adapter_on_projections_whose_rows_are_sorted(
    new_engine, family_folder, tmp_path, family
):
    # A token takes all experts, so that no rounding can change which.
    folder = family_folder(family, num_experts_per_tok=7, top_k_experts=7)
    modules = r".*\.(self_attn\.._proj|linear_attn\.(in|out)_proj.*|per_layer_projection)"
    theirs = logits_of(adapt(folder, tmp_path, target_modules=modules), PROMPT)
    tuned = new_engine(folder, precision="portable").variant(adapter=tmp_path)
    assert_close(tuned.logits(PROMPT, last=len(PROMPT)), theirs)


@pytest.mark.native_only
def test_an_adapter_does_not_fit_value_heads_that_gguf_reordered(
    new_engine, family_folder, tmp_path
):
    folder = family_folder("qwen3_5_text")
    adapt(folder, tmp_path, target_modules=["out_proj"])
    write_gguf(tmp_path / "model.gguf", folder)
    with pytest.raises(kvgrove.ModelError, match=r"linear_attn\.out_proj"):
        new_engine(tmp_path / "model.gguf").variant(adapter=tmp_path)


def test_base_and_adapter_never_share_state(new_engine, adapter, tmp_path, assert_same):
    base = new_engine(cache_dir=tmp_path / "cache")
    base.context(PROMPT).save(tmp_path / "base.safetensors")
    tuned = base.variant(adapter=adapter)

    with work(tuned) as cold:
        logits = tuned.logits(PROMPT)
    with work(tuned) as warm:
        assert_same(tuned.logits(PROMPT), logits)

    assert (cold.cached, warm.cached) == (0, len(PROMPT) - 1)
    assert_same(base.logits(PROMPT), new_engine().logits(PROMPT))
    assert_same(logits, new_engine(chunk_size=7).variant(adapter=adapter).logits(PROMPT))
    with pytest.raises(kvgrove.StateError, match="adapter"):
        tuned.restore(tmp_path / "base.safetensors")


def test_an_adapter_is_known_by_its_numbers(engine, tiny_folder, adapter, tmp_path):
    shutil.copytree(adapter, tmp_path / "copy")
    adapt(tiny_folder, tmp_path / "weights", seed=1)
    adapt(tiny_folder, tmp_path / "alpha", lora_alpha=6)
    folders = [adapter, *(tmp_path / name for name in ("copy", "weights", "alpha"))]

    prints = [engine.variant(adapter=folder).fingerprint for folder in folders]

    assert prints[0] == prints[1]
    assert len({engine.fingerprint, *prints}) == 4


@pytest.mark.parametrize("backend", ["native", "transformers"])
@pytest.mark.native_only  # It runs on both by itself.
def test_a_stretched_and_adapted_model_at_8000_tokens(new_engine, tiny_model, tmp_path, backend):
    scaling, prompt = {"rope_type": "linear", "factor": 4.0}, random_ids(8000)
    theirs = logits_of(
        adapt(tiny_model(positions=2048, rope_scaling=scaling), tmp_path), prompt, 300
    )
    for chunk_size in (333, 8192):
        base = new_engine(
            tiny_model(positions=2048), backend=backend, precision="portable", chunk_size=chunk_size
        )
        tuned = base.variant(adapter=tmp_path, rope_scaling=scaling)
        assert_close(tuned.logits(prompt, last=300), theirs)


@pytest.mark.parametrize(
    "change",
    [
        {"use_dora": True},
        {"peft_type": "IA3"},
        {"init_lora_weights": "pissa"},
        {"lora_alpha": "8"},
        {"alpha_pattern": {"(": 2}},
        {"alpha_pattern": [2]},
    ],
    ids=str,
)
def test_another_method_or_a_bad_config_is_named(engine, adapter, tmp_path, change):
    config = shutil.copytree(adapter, tmp_path / "copy") / "adapter_config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | change))
    with pytest.raises(kvgrove.ModelError, match=next(iter(change))):
        engine.variant(adapter=config.parent)


def test_a_missing_cut_or_foreign_adapter_is_named(new_engine, tiny_model, adapter, tmp_path):
    cut = shutil.copytree(adapter, tmp_path / "cut") / "adapter_model.safetensors"
    cut.write_bytes(cut.read_bytes()[:-1])
    adapt(tiny_model(), tmp_path / "embedding", target_modules=["embed_tokens"])
    cases = [
        ({}, tmp_path / "nowhere", "missing"),
        ({}, cut.parent, "cut short"),
        ({}, tmp_path / "embedding", "unsupported"),
        ({"layers": 1}, adapter, "another model"),
        ({"intermediate": 64}, adapter, "another model"),
    ]
    for options, folder, cause in cases:
        with pytest.raises(kvgrove.ModelError, match=cause):
            new_engine(tiny_model(**options)).variant(adapter=folder)


@pytest.mark.parametrize("file", ["chat_template.jinja", "tokenizer_config.json"])
def test_an_adapter_brings_its_chat_template(new_engine, engine, adapter, tmp_path, file):
    template, folder = "Q: {{ messages[0].content }}", shutil.copytree(adapter, tmp_path / "lora")
    stored = json.dumps({"chat_template": template}) if file.endswith("json") else template
    (folder / file).write_text(stored)
    (tmp_path / "given.jinja").write_text("Given: {{ messages[0].content }}")

    def prompt_of(each):
        return each.detokenize(each.chat([{"role": "user", "content": "Hi"}]).tokens)

    usual = prompt_of(engine)
    assert prompt_of(engine.variant(adapter=folder)) == "Q: Hi"
    assert prompt_of(engine) == usual != "Q: Hi"
    given = new_engine(adapter=folder, chat_template=tmp_path / "given.jinja")
    assert prompt_of(given.variant(layers=[0])) == "Given: Hi"
