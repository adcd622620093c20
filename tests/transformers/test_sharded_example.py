import runpy
import sys
from pathlib import Path

import transformers

from keepstep import checkpoints
from tests.support.trainers import launch_ranks, warnings_of

EXAMPLE = Path(__file__).parents[2] / "examples/transformers_fsdp.py"


def example(job):
    sys.argv = [str(EXAMPLE), str(job.directory)]
    names = runpy.run_path(str(EXAMPLE), run_name="__main__")
    return [each["loss"] for each in names["trainer"].state.log_history if "loss" in each]


def test_the_example_learns_in_shards_and_exports_a_model_with_its_tokenizer(tmp_path):
    ranks = launch_ranks(example, {}, tmp_path)
    first, *_, last = ranks[0].result
    assert last < 0.8 * first and warnings_of(ranks) == []
    assert len(list(checkpoints(tmp_path / "run")[-1].path.glob("model.rank-*"))) == 2
    tokenizer = transformers.ByT5Tokenizer.from_pretrained(tmp_path / "model")
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "model")
    assert len(tokenizer) == model.config.vocab_size
    text = tokenizer("the statement is executed", return_tensors="pt").input_ids
    assert model(text, labels=text).loss < first
