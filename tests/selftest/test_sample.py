"""The layers that the check takes stand for the whole model."""

from kvgrove.checkpoint import open_checkpoint
from kvgrove.models import build_model, ops
from kvgrove.models.tensors import read_vector
from kvgrove.selftest.sample import sample_layers, with_small_biases
from tests.support.tiny import write_tiny


def test_a_late_layer_of_another_type_is_taken(tiny_model):
    with open_checkpoint(tiny_model(layers=6)) as checkpoint:
        model = build_model(checkpoint.config, checkpoint, None)

    alike = sample_layers(model, lambda matrix: "q4_k")
    mixed = sample_layers(model, lambda matrix: "layers.4.mlp" in matrix.parts[0].name)

    assert alike.layers == model.layers[:2]
    assert mixed.layers == (*model.layers[:2], model.layers[4])


def test_only_large_biases_are_scaled_down(tmp_path):
    def enlarge(weights):
        weights["model.layers.0.self_attn.k_proj.bias"] *= 1000

    with open_checkpoint(write_tiny(tmp_path, attention_bias=True, edit=enlarge)) as checkpoint:
        model = with_small_biases(build_model(checkpoint.config, checkpoint, None), checkpoint)
        biases = [bias for op in model.ops if isinstance(op, ops.Linear) for bias in op.biases]
        [scaled] = [bias for bias in biases if bias.factor != 1]

        assert scaled.name.endswith("0.self_attn.k_proj.bias")
        assert 3.9 < abs(read_vector(checkpoint, scaled)).max() < 4.1
