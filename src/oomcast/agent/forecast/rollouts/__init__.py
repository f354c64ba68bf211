"""Forecasts a trainer that generates its own batches, as GRPO's does.

Its loader gives prompts, so a batch's shape is known only once they are tokenized and completed.
Every completion is taken to reach its limit, and every prompt of a rollout to be as long as the
longest. A rollout's memory then follows from one length, which is known without running it. So its
steps are read ahead, skipped and replayed like those of any other trainer.

- `prompts` describes a batch of prompts by the shape that it will have.
- `rewards` keeps a reward function from making the forecast slow, or ending it.
- `rollouts` holds `Rollouts`, through which `record/` uses this package.

vLLM's stand-in is in `virtual_gpu/vllm/`.
"""
