"""GGUF files of any family, beside llama.cpp. docs/performance.md has the method."""

import argparse
import shutil
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

import kvgrove
from benchmarks.common.machine import ROOT, cpu_name
from benchmarks.common.measuring import markdown, ratios, spread, timed
from benchmarks.common.options import MODEL, parser_with_model, positive
from benchmarks.common.text import natural_tokens
from benchmarks.common.workloads import FULL, QUICK, WARM_UP_PROMPT, WARM_UP_TOKENS, Tokens
from benchmarks.peers.llama_tools import IK_SETTINGS, LlamaTools
from benchmarks.quantized import check_memory
from kvgrove.checkpoint import open_checkpoint

HYBRID = "random-qwen3.5-0.8b"
PREFIX, ITEM = 400, 40
SAMPLE = 16  # Items that stand for all, where all would take an hour.


def write_hybrid(folder: Path) -> None:
    """Qwen3.5-0.8B's shape with transformers' initial weights, and SmolLM2's tokenizer."""
    import torch
    from transformers import AutoModelForCausalLM, Qwen3_5TextConfig

    rope = {"rope_theta": 1e7, "partial_rotary_factor": 0.25, "mrope_section": [11, 11, 10]}
    config = Qwen3_5TextConfig(
        vocab_size=248_320,
        hidden_size=1024,
        intermediate_size=3584,
        num_hidden_layers=24,
        num_attention_heads=8,
        num_key_value_heads=2,
        head_dim=256,
        linear_num_key_heads=16,
        linear_num_value_heads=16,
        linear_key_head_dim=128,
        linear_value_head_dim=128,
        tie_word_embeddings=True,
        rope_parameters={"rope_type": "default", **rope},
    )
    torch.manual_seed(0)
    AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copy(folder_of(MODEL) / name, folder)


def folder_of(model: str) -> Path:
    with open_checkpoint(model) as checkpoint:
        return checkpoint.folder


def gguf_file(folder: Path, kind: str, options: argparse.Namespace, llama: LlamaTools) -> Path:
    """Made on first use, by llama.cpp's converter and `llama-quantize`."""
    whole, path = (
        options.work_dir / f"{Path(options.model).name}-{k}.gguf" for k in ("bf16", kind)
    )
    if not path.exists() and not whole.exists():
        llama.convert(folder, whole, *["--no-mtp"] * (options.model == HYBRID))
    if not path.exists():
        llama.quantize(whole, kind, path)
    return path


def speed(
    path: Path, text: Iterator[int], options: argparse.Namespace, llama: LlamaTools
) -> list[list[str]]:
    sizes = QUICK if options.quick else FULL
    work = {"cold": (sizes.cold, 0), "decode": (sizes.decode_prompt, sizes.decode_tokens)}
    peers = {"llama.cpp": llama}
    if options.ik:
        peers["ik_llama.cpp"] = LlamaTools(options.ik, None, options.threads, IK_SETTINGS)
    rows = [[path.name, "kvgrove, s", *(f"{peer}'s time over ours" for peer in peers)]]
    with kvgrove.load(path, threads=options.threads, speculate=False) as engine:
        engine.generate(take(text, WARM_UP_PROMPT), max_tokens=WARM_UP_TOKENS, ignore_eos=True)
        for name in options.workloads:
            prompt, new_tokens = work[name]
            ours, theirs = [], {peer: [] for peer in peers.values()}
            for _ in range(options.rounds):
                engine.clear()
                # The prompt's own pass gives one token, which llama-bench does not count.
                keywords = {"max_tokens": new_tokens + 1, "ignore_eos": True}
                ours.append(timed(engine.generate, take(text, prompt), **keywords)[0])
                for peer, own in theirs.items():
                    own.append(peer.seconds(path, prompt, new_tokens))
            kind, task = path.stem.rpartition("-")[2], f"{prompt:,} tokens in, {new_tokens} out"
            times = dict(zip(peers, theirs.values(), strict=True))
            options.panels[f"{kind}: {task}"] = {"kvgrove": ours, **times}
            rows.append([name, spread(ours), *(spread(ratios(t, ours)) for t in theirs.values())])
    return rows


def label(
    path: Path, text: Iterator[int], options: argparse.Namespace, llama: LlamaTools
) -> list[list[str]]:
    count, prefix = 2 * SAMPLE if options.quick else options.items, take(text, PREFIX)
    together = [prefix + take(text, ITEM) for _ in range(max(count, 2 * SAMPLE))]
    singly = [[prefix + take(text, ITEM)] for _ in range(max(len(together) // 8, 1))]
    with kvgrove.load(path, threads=options.threads, speculate=False) as engine:

        def seconds(calls: list[list[Tokens]]) -> float:
            return sum(timed(engine.generate, prompts, max_tokens=1)[0] for prompts in calls)

        unshared = [take(text, PREFIX + ITEM) for _ in range(SAMPLE // 4)]
        plain = seconds([unshared]) / len(unshared) * (len(together) + len(singly))
        engine.clear()
        before = engine.stats().computed_tokens
        ours = seconds([together, *singly])
        computed = engine.stats().computed_tokens - before
    with llama.server(path) as complete:
        first, later = (timed(complete, together[at : at + SAMPLE])[0] for at in (0, SAMPLE))
        alone = [timed(complete, prompts)[0] for prompts in singly[:4]]
    theirs = first + later * (len(together) / SAMPLE - 1) + sum(alone) / len(alone) * len(singly)
    return [
        [f"{path.name}, {len(together)} + {len(singly)} items", "seconds", "over ours"],
        [f"kvgrove, which computed {computed:,} tokens", f"{ours:.1f}", "1"],
        ["kvgrove without reuse", f"~{plain:.0f}", f"~{plain / ours:.1f}"],
        ["llama-server", f"~{theirs:.0f}", f"~{theirs / ours:.1f}"],
    ]


def take(text: Iterator[int], count: int) -> Tokens:
    return list(islice(text, count))


def parse(arguments: list[str] | None) -> argparse.Namespace:
    parser = parser_with_model(__doc__, "python -m benchmarks.families", default=HYBRID)
    add = parser.add_argument
    add("tasks", nargs="+", choices=["files", "speed", "label", "memory"])
    add("--llama", type=Path, required=True, help="the folder of llama.cpp's programs")
    add("--llama-source", type=Path, help="its source tree, to convert a model")
    add("--ik", type=Path, help="the folder of ik_llama.cpp's llama-bench, as another peer")
    add("--types", nargs="+", default=["Q8_0", "Q4_K_M"], help="as llama-quantize names them")
    add("--items", type=positive, default=512, help="in label's first call (default: 512)")
    both = ["cold", "decode"]
    add("--workloads", nargs="+", choices=both, default=both, help="of speed")
    add("--rounds", type=positive, default=1, help="of speed")
    add("--work-dir", type=Path, default=ROOT / "build" / "benchmarks", help="for models")
    add("--chart", type=Path, metavar="PNG", help="also draw the times of speed")
    parser.set_defaults(panels={})
    return parser.parse_args(arguments)


def main(arguments: list[str] | None = None) -> int:
    options = parse(arguments)
    llama = LlamaTools(options.llama, options.llama_source, options.threads)
    options.work_dir.mkdir(parents=True, exist_ok=True)
    folder = options.work_dir / HYBRID if options.model == HYBRID else folder_of(options.model)
    if options.model == HYBRID and not (folder / "tokenizer_config.json").exists():
        write_hybrid(folder)
    text, fits = natural_tokens(folder), True
    print(f"{cpu_name()}, threads={options.threads}{', quick sizes' * options.quick}\n")
    for kind in options.types:
        path = gguf_file(folder, kind, options, llama)
        for task in (speed, label):
            if task.__name__ in options.tasks:
                print(markdown(task(path, text, options, llama)), end="\n\n", flush=True)
        if "memory" in options.tasks:
            fits &= check_memory(path, [take(text, 512)], options.threads)
    if options.chart and options.panels:
        from benchmarks.peers.chart import draw_times

        caption = f"{Path(options.model).name} on {cpu_name()}, threads={options.threads}"
        draw_times(options.panels, caption, options.chart)
    return 0 if fits else 1


if __name__ == "__main__":
    raise SystemExit(main())
