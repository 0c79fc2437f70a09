import numpy as np
import pytest
from cmn_ai.callbacks import hook as original

import layerscope
from layerscope.bench import models, variants
from layerscope.bench.timing import Figure


def recording(source, workload, is_forward):
    model = variants.twin(workload.model)
    stats = source.ActivationStats(list(model), is_forward)
    stats.set_learner(model)  # all that it asks of a learner is `training`
    stats.before_fit()
    return lambda: (workload.step(model), stats)


@pytest.mark.filterwarnings("ignore:Full backward hook")
@pytest.mark.parametrize("is_forward", [True, False])
@pytest.mark.parametrize(("name", "target"), [("cnn", 0.1), ("tiny", 1)])
def test_added_time_against_the_originals(race, report, name, target, is_forward):
    workload = models.WORKLOADS[name]("cpu")
    jobs = {
        source.__name__: recording(source, workload, is_forward)
        for source in (layerscope, original)
    }
    result = race(jobs | {"bare": variants.bare(variants.Task(workload)).step}, 150)
    ours, theirs = (result.seconds(job) - result.seconds("bare") for job in jobs)
    kind = "activations" if is_forward else "gradients"
    what = f"drop-in on {name}, {kind}: added time against cmn_ai's"
    report(what, Figure.of(ours / np.median(theirs)))
