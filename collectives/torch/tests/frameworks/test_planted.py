"""What rankwise says of the faults in `planted.py`."""

from pathlib import Path

import planted
import planted_jobs
import pytest


def number(mark):
    lines = Path(planted.__file__).read_text().splitlines()
    (found,) = (it for it, line in enumerate(lines, 1) if line.endswith(f"  # {mark}"))
    return found


def site(mark):
    return f"{planted.__file__}:{number(mark)}"


def frame(mark):
    return f'{planted.__file__}", line {number(mark)},'


# What the error says, on every rank that gets one.
WORDS = {
    "logging": [f"rank 0 at {site('gradients')}:", f"rank 1 at {site('logging')}:"],
    "gather": [f"rank 1 at {site('gather')}:", "all_gather(f32 x 12)"],
    "loader": ["where rank 1 is:", frame("batches"), "in _next_data"],
    "regex": ["where rank 1 is:", frame("regex")],
    "input": [
        f"rank 1, step 5: input 0 of ResNetForImageClassification (input, at {site('forward')})"
    ],
    "forward": [
        "rank 1, step 5: model.layers.0.input_layernorm (",
        "NaN from finite inputs in the for",
    ],
    "loss": ["rank 1, step 5: GPT2LMHeadModel (", "loss = "],
    "backward": [f"rank 1, step 5: resnet.pooler (SqrtBackward0, at {site('backward')})"],
    "optimiser": [f"step 1: model.embed_tokens.weight (AdamW, at {site('optimiser')})"],
    "parameter": ["rank 1, step 5: model.layers.1.mlp.up_proj.weight (parameter, "],
    "bit": ["rank 1, step 64: model.layers.1.mlp.up_proj.weight (", "on ranks 0,2"],
    "clipping": ["rank 1, step 8: classifier.1.weight (", "on rank 0"],
}


@pytest.mark.parametrize("fault", WORDS)
def test_every_rank_is_told(fault, tmp_path):
    outcomes = planted_jobs.run(fault, tmp_path)
    assert len(outcomes) == planted_jobs.FAULTS[fault][1] - (fault in planted_jobs.HANGS)
    for it in outcomes.values():
        assert it.error and all(words in it.error for words in WORDS[fault]), it.printed


@pytest.mark.parametrize("job", planted_jobs.HEALTHY)
def test_padding_and_attention_masks_are_no_fault(job, tmp_path):
    outcomes = planted_jobs.run(job, tmp_path).values()
    assert [(it.step, it.error) for it in outcomes] == [(planted_jobs.HEALTHY[job][2], None)] * 2
    assert not any("rankwise:" in it.printed for it in outcomes)
