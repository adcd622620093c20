import pytest

from keepstep import Every, checkpoints
from tests.support import transformers_scripts as scripts
from tests.support.sweeps import long, quick_only
from tests.support.trainers import assert_exact, launch
from tests.support.transformers_scripts import train

WORKERS = dict(dataloader_num_workers=2)
CASES = {
    "plain": dict(stride=1),
    "workers, accumulation and evaluation": dict(
        gradient_accumulation_steps=2, eval_steps=2, stride=2, **WORKERS
    ),
    "persistent workers": dict(dataloader_persistent_workers=True, **WORKERS),
    "a stream": dict(data="stream", max_steps=9, stride=2),
    "a stream with workers": dict(data="stream", max_steps=9, **WORKERS),
    "an unseeded sampler": dict(accelerator_config={"use_seedable_sampler": False}),
    "batches grouped by length": dict(train_sampling_strategy="group_by_length"),
    "a subclass with a loader of its own": dict(kind=scripts.PlainLoader),
    "a plateau scheduler": dict(
        lr_scheduler_type="reduce_lr_on_plateau",
        lr_scheduler_kwargs=dict(patience=0, mode="max"),
        eval_strategy="epoch",
        logging_strategy="epoch",
        eval_on_start=True,
        num_train_epochs=3,
    ),
    "logging by epoch and a limit inside one": dict(logging_strategy="epoch", max_steps=7),
    "hooks that change the state": dict(hooks=["busy"]),
    "early stopping": dict(
        hooks=["stopping"], metric_for_best_model="loss", greater_is_better=True, max_steps=40
    ),
    "LoRA": dict(model={"adapters": "lora"}),
}
QUICK = ("plain", "workers, accumulation and evaluation", "a stream", "LoRA")


@pytest.mark.parametrize("case", quick_only(CASES, *QUICK))
def test_a_killed_training_ends_as_one_without_keepstep(tmp_path, case):
    assert_exact(train, tmp_path, **{"stride": 3, **CASES[case]})


@pytest.mark.parametrize(
    ("options", "step"),
    [
        (dict(hooks=["cuts"], gradient_accumulation_steps=2), 1),
        # Transformers 5.5 leaves the last two of the stream's six batches without an update.
        long(dict(data="stream", gradient_accumulation_steps=4, max_steps=4), 2),
    ],
)
def test_an_epoch_that_ends_within_an_accumulation_loses_no_gradient(tmp_path, options, step):
    launch(train, options, tmp_path, ("step", step + 1), every=Every(epochs=1))
    assert checkpoints(tmp_path)[0].epoch == 1
    assert launch(train, options, tmp_path).result == launch(train, options).result
