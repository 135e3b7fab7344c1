"""OpenVINO GenAI's ContinuousBatchingPipeline, with prefix caching and 16-bit KV."""

import sys

import numpy as np

from benchmarks.common.workloads import Tokens
from benchmarks.peers.engines.base import PromptDriver, Setup

# Importing OpenVINO sends a usage report if this package can be imported. None forbids that.
sys.modules["openvino_telemetry"] = None

import openvino  # noqa: E402
import openvino_genai as genai  # noqa: E402

BLOCK_TOKENS = 32


class EngineDriver(PromptDriver):
    def __init__(self, setup: Setup) -> None:
        scheduler = genai.SchedulerConfig()
        scheduler.enable_prefix_caching = True
        scheduler.max_num_batched_tokens = setup.settings["batch_tokens"]
        scheduler.num_kv_blocks = setup.positions // BLOCK_TOKENS + 2 * setup.sequences + 16
        properties = {
            "INFERENCE_NUM_THREADS": setup.threads,
            "KV_CACHE_PRECISION": setup.settings["kv"],
        }
        self.pipeline = genai.ContinuousBatchingPipeline(setup.model, scheduler, "CPU", properties)

    def prepare(self, prefix: Tokens) -> None:
        # The pipeline cannot drop its cache, but no job continues an earlier job's text.
        if prefix:
            self.generate(prefix, [[]], 1)

    def generate(self, prefix: Tokens, parts: list[Tokens], count: int) -> list[Tokens]:
        config = genai.GenerationConfig()
        config.max_new_tokens = count
        config.ignore_eos = True
        prompts = [openvino.Tensor(np.array([prefix + part], np.int64)) for part in parts]
        results = self.pipeline.generate(prompts, [config] * len(prompts))
        return [list(result.m_generation_ids[0]) for result in results]
