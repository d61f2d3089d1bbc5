"""The tiny simulator, as a benchmark for vla-eval's harness."""

import json
from pathlib import Path

import toy
from vla_eval.benchmarks.base import StepBenchmark, StepResult


class Toy(StepBenchmark):
    def get_tasks(self):
        return [{"name": "toy"}]

    def reset(self, task):
        self.index = task["episode_idx"]
        self.sim = toy.Sim(self.index)
        return self.sim.observe()

    def step(self, action):
        self.sim.apply(action["actions"])
        return StepResult(self.sim.observe(), 0.0, len(self.sim.actions) == toy.STEPS, {})

    def make_obs(self, raw_obs, task):
        return toy.as_vla_eval(*raw_obs)

    def get_step_result(self, step_result):
        Path(f"actions{self.index}.json").write_text(json.dumps(self.sim.actions))
        return {"success": step_result.done}
