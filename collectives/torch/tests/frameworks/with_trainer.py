"""Hugging Face's Trainer. The rank that DYING names is killed after its second step."""

import os
import signal

import tiny
from transformers import Trainer, TrainerCallback, TrainerState, TrainingArguments


class Die(TrainerCallback):
    def on_step_end(
        self, args: TrainingArguments, state: TrainerState, *_: object, **__: object
    ) -> None:
        if state.global_step == 2 and os.environ.get("DYING") == str(args.process_index):
            os.kill(os.getpid(), signal.SIGKILL)


arguments = TrainingArguments(
    "output",
    per_device_train_batch_size=4,
    num_train_epochs=1,
    learning_rate=0.01,
    logging_steps=2,
    # On Python 3.13, a bar that an exception has left open crashes the interpreter at exit.
    disable_tqdm=True,
)
texts = tiny.texts()
trainer = Trainer(tiny.model(), arguments, train_dataset=texts, eval_dataset=texts, callbacks=[Die])
trainer.train()
trainer.evaluate()
tiny.save(trainer.model, trainer.state.global_step)
