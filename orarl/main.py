"""Usage: orarl train [DATA] [RECIPE.yaml] [key=value ...]

Train a model: first on your labels (SFT), and then on its own responses (RL). The same command resumes.

  orarl train tickets.csv data.task=classification trainer.output_dir=run

  data.task=NAME            classification, text, entities, math, extractive_qa, json, ...
  reward.function=FILE:F    your own reward in place of a task's, or judge
  model.path=NAME           a hub name or a folder (default: HuggingFaceTB/SmolLM2-135M-Instruct)
  model.lora_rank=16        train a LoRA adapter, in far less memory
  data.columns.prompt=NAME  the column of the prompt, and likewise data.columns.answer
  data.val_files=FILE       validate on this file (default: hold out a tenth of DATA)
  algorithm=NAME            auto, sft, grpo, orarl, dapo, ... (default: auto)
  trainer.minutes=N         train this long (default: until validation levels off)
  rollout.max_new_tokens=N  the token limit of a response
  actor.lr=1e-5             the learning rate (default: by the model's size)
  trainer.output_dir=RUN    the run folder (default: one in runs/)
  trainer.dry_run=true      only check the input, and print the plan and its time

  --resume RUN              go on with a run's own settings
  -m trainer.seed=1,2,3     train once for each value

orarl keys lists all settings, and orarl keys WORD searches them.
"""

import logging

from orarl.cli import run_command
from orarl.config.schema import Config

logger = logging.getLogger("orarl")


def main() -> None:
    """Run the command."""
    run_command(_train, __doc__)


def _train(config: Config) -> None:
    # Importing torch takes seconds, so say first what is coming.
    action = "Checking" if config.trainer.dry_run else "Starting"
    logger.info("%s %s on %s, in %s.", action, config.algorithm.name, config.model.path, config.trainer.output_dir)
    from orarl.jobs.export.scratch import remove_abandoned
    from orarl.trainer.dry_run import describe_run
    from orarl.trainer.logs.summary import run_summary
    from orarl.trainer.trainer import train

    if config.trainer.dry_run:
        print(describe_run(config))
        return
    remove_abandoned()
    print(run_summary(train(config)))


if __name__ == "__main__":
    main()
