"""Steer a model's mood, and watch the change pass through its layers with the logit lens."""

import argparse

import numpy as np
from matplotlib.figure import Figure

import kvgrove

PROMPT = "When I woke up this morning, I felt"
FRAMES = ["Today I feel so {}", "The news made her {}", "It was a {}", "He looked very {}"]
HAPPY, SAD = ["happy", "joyful", "wonderful"], ["sad", "miserable", "terrible"]


def mean_state(engine: kvgrove.Engine, words: list[str], layer: int) -> np.ndarray:
    texts = [frame.format(word) for frame in FRAMES for word in words]
    return np.mean(engine.hidden_states(texts, layers=[layer]), axis=0)[0]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("-m", "--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--strength", type=float, default=0.7)
    parser.add_argument("-o", "--output", default="lens.png")
    options = parser.parse_args()

    figure = Figure(layout="constrained")
    axes = figure.add_subplot(xlabel="layer", ylabel="logit of ' happy' less that of ' sad'")
    with kvgrove.load(options.model) as engine:
        middle = engine.layer_count // 2
        vector = mean_state(engine, HAPPY, middle) - mean_state(engine, SAD, middle)
        happy, sad = (engine.tokenize(word, False)[-1] for word in (" happy", " sad"))
        for name, sign in {"happy": 1, "plain": 0, "sad": -1}.items():
            with engine.variant(steer={middle: sign * options.strength * vector}) as steered:
                print(f"{name:6}{steered.generate(PROMPT, max_tokens=24).text!r}")
                lens = steered.logits(PROMPT, layers=range(engine.layer_count + 1))
            axes.plot(lens[:, happy] - lens[:, sad], marker=".", label=name)
    axes.set_title(f"{PROMPT}…")
    axes.legend(title=f"steered at {middle}")
    figure.savefig(options.output)
    print(f"Wrote {options.output}")
